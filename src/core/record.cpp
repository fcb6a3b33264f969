// A record is text. Only its words count, and the last is a checksum of the others:
//
//   wootz-record 1
//   card sm_120-170
//   build 9f86d081884c7d65
//   passed KERNEL
//   failed KERNEL
//   choose PROBLEM KERNEL VARIANT
//   end CHECKSUM

#include "wootz/record.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>
#include <filesystem>
#include <fstream>
#include <iterator>

#include "core/common.h"
#include "wootz/build.h"

namespace wootz {
namespace {

namespace fs = std::filesystem;
using Words = std::vector<std::string>;

constexpr std::string_view kMagic = "wootz-record", kFormat = "1";
constexpr uintmax_t kMostBytes = 1 << 24;

struct Ignored : std::runtime_error {
  using std::runtime_error::runtime_error;
};

std::string card_of(const DeviceInfo& device) {
  return device.arch ? "sm_" + std::to_string(device.arch) + '-' + std::to_string(device.sms) : "cpu";
}

Words words_of(std::istream&& text) { return {std::istream_iterator<std::string>(text), {}}; }

/// FNV-1a.
std::string checksum(const Words& words) {
  uint64_t hash = 0xCBF29CE484222325;
  for (const std::string& word : words) {
    for (const unsigned char letter : word + ' ') hash = (hash ^ letter) * 0x100000001B3;
  }
  return std::to_string(hash);
}

const std::string& one_word(const std::string& name) {
  if (words_of(std::istringstream(name)) == Words{name}) return name;
  fail(Error::Kind::argument, "write_record: a name is '", name, "', expected one word");
}

std::string format(const Record& record, const DeviceInfo& device) {
  std::string text = concat(kMagic, ' ', kFormat, "\ncard ", card_of(device), "\nbuild ", build_id(), '\n');
  for (const auto& [kernel, passed] : record.passed) text += (passed ? "passed " : "failed ") + one_word(kernel) + '\n';
  for (const auto& [problem, choice] : record.choices) {
    text +=
        concat("choose ", one_word(problem), ' ', one_word(choice.kernel), ' ', std::to_string(choice.variant), '\n');
  }
  text += "end ";
  return text + checksum(words_of(std::istringstream(text))) + '\n';
}

Record parse(Words words, const DeviceInfo& device) {
  if (words.size() < 2 || !words[0].ends_with(kMagic)) throw Ignored("it is no record");
  if (words[1] != kFormat) throw Ignored(concat("its format is ", words[1], ", and this build reads ", kFormat));
  words[0] = kMagic;  // Without any byte order mark.
  const std::string last = words.back();
  words.pop_back();
  if (last != checksum(words)) throw Ignored("it is damaged");

  size_t at = 2;
  auto next = [&]() -> const std::string& { return at < words.size() ? words[at++] : throw Ignored("it is damaged"); };
  for (const auto& [key, own] : {std::pair("card", card_of(device)), {"build", build_id()}}) {
    if (next() != key) throw Ignored("it is damaged");
    if (const auto& theirs = next(); theirs != own)
      throw Ignored(concat("it is for ", key, ' ', theirs, ", and this is ", own));
  }
  Record record;
  for (std::string kind = next(); kind != "end"; kind = next()) {
    if (kind == "passed" || kind == "failed") {
      record.passed[next()] = kind == "passed";
      continue;
    }
    if (kind != "choose") throw Ignored("it is damaged");
    Choice& choice = record.choices[next()];
    choice.kernel = next();
    choice.variant = std::strtoll(next().c_str(), nullptr, 10);
  }
  return record;
}

/// False, with `errno` set, if it failed.
bool replace_file(const std::string& path, const std::string& text) {
  std::string temporary = path + ".XXXXXX";
  const int file = mkstemp(temporary.data());
  if (file < 0) return false;
  errno = ENOSPC;  // For a short write, which sets none.
  constexpr mode_t kReadByAll = 0644;
  bool whole = write(file, text.data(), text.size()) == std::ssize(text) && !fchmod(file, kReadByAll) && !fsync(file);
  whole &= !close(file);
  if (whole && !rename(temporary.c_str(), path.c_str())) return true;
  const int reason = errno;
  unlink(temporary.c_str());
  errno = reason;
  return false;
}

}  // namespace

std::string record_path(const DeviceInfo& device) {
  for (const auto& [variable, below] :
       {std::pair("WOOTZ_CACHE", ""), {"XDG_CACHE_HOME", "wootz"}, {"HOME", ".cache/wootz"}}) {
    const char* folder = std::getenv(variable);
    if (folder && *folder) return fs::path(folder) / below / concat(card_of(device), '-', build_id(), ".record");
  }
  return "";
}

Record read_record(const std::string& path, const DeviceInfo& device) {
  std::error_code error;
  const uintmax_t bytes = fs::file_size(path, error);
  if (error == std::errc::no_such_file_or_directory || error == std::errc::not_a_directory) return {};
  try {
    if (error) throw Ignored(error.message());
    if (bytes > kMostBytes) throw Ignored("it is no record");
    std::ifstream file(path);
    if (!file) throw Ignored("it cannot be read");
    return parse(words_of(std::move(file)), device);
  } catch (const Ignored& reason) {
    std::fprintf(stderr, "wootz: ignoring %s: %s\n", path.c_str(), reason.what());
    return {};
  }
}

void write_record(const std::string& path, const DeviceInfo& device, const Record& record) {
  if (path.empty()) fail(Error::Kind::file, "there is no folder for the record: set WOOTZ_CACHE");
  const std::string text = format(record, device);
  std::error_code error;
  if (const fs::path folder = fs::path(path).parent_path(); !folder.empty()) fs::create_directories(folder, error);
  if (!error && !replace_file(path, text)) error.assign(errno, std::generic_category());
  if (error) fail(Error::Kind::file, "cannot write ", path, ": ", error.message());
}

}  // namespace wootz
