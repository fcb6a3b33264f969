#pragma once

#include <map>
#include <string>
#include <vector>

#include "wootz/context.h"

namespace wootz {

struct Choice {
  std::string kernel;
  int64_t variant = 0;  ///< As in `Settings`.

  bool operator==(const Choice&) const = default;
};

/// What `wootz check` and `wootz tune` found for one kind of card under one build.
struct Record {
  /// By kernel. One that failed is not chosen, nor is an unproven one that has not passed.
  std::map<std::string, bool, std::less<>> passed;
  /// By `Call::problem`. A choice that does not suit a call is passed over, as all are with `batch_invariant`.
  std::map<std::string, Choice, std::less<>> choices;

  bool operator==(const Record&) const = default;
};

/// What `Settings::observe` is told.
struct Call {
  const char* op;
  const char* kernel;
  std::string problem;             ///< One word for the calls that share a choice. Empty if the op cannot be tuned.
  std::vector<Choice> candidates;  ///< What is worth timing, starting with what runs when nothing has been tuned.
};

/// A file for this card and build, in $WOOTZ_CACHE, or else in `wootz` under $XDG_CACHE_HOME or ~/.cache. Empty if none
/// of those is set. Here and below, `device` is the card as it is, with no limit on its SMs.
WOOTZ_API std::string record_path(const DeviceInfo& device);

/// Empty if there is no such file. One that is damaged, or for another card or build, also gets a warning on stderr.
WOOTZ_API Record read_record(const std::string& path, const DeviceInfo& device);

/// Makes any missing folders, and replaces the file atomically.
WOOTZ_API void write_record(const std::string& path, const DeviceInfo& device, const Record& record);

}  // namespace wootz
