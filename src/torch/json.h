// Just enough JSON for what the binding tells Python.
#pragma once

#include <string>
#include <string_view>
#include <utility>

namespace wootz::binding::json {

/// Text that is JSON already.
struct Value {
  std::string text;

  Value(bool flag) : text(flag ? "true" : "false") {}
  Value(int64_t number) : text(std::to_string(number)) {}
  Value(const char* string) : Value(std::string(string)) {}
  /// It has no control characters.
  Value(const std::string& string) : text(1, '"') {
    for (const char letter : string) (text += letter == '"' || letter == '\\' ? "\\" : "") += letter;
    text += '"';
  }

  /// `item` gives the text of each.
  template <class Range, class Item>
  Value(char open, const Range& range, Item item, char close) : text(1, open) {
    const char* comma = "";
    for (const auto& each : range) (text += std::exchange(comma, ", ")) += item(each);
    text += close;
  }
};

inline Value object(std::initializer_list<std::pair<const char*, Value>> fields) {
  return {'{', fields, [](const auto& field) { return Value(field.first).text + ": " + field.second.text; }, '}'};
}

template <class Range, class Convert>
Value list(const Range& range, Convert convert) {
  return {'[', range, [&](const auto& each) { return Value(convert(each)).text; }, ']'};
}

}  // namespace wootz::binding::json
