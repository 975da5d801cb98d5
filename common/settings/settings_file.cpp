#include "common/settings/settings_file.h"

#include <ini.h>
#include <sys/stat.h>

#include <cstdio>
#include <cstring>

#include "common/descriptor.h"
#include "common/settings/restrictions.h"
#include "common/settings/values.h"

namespace verbshim::settings {
namespace {

constexpr size_t kMaxProblems = 20;

struct Entry {
  std::array<char, kMaxLineLength + 1> section, key, value;
};

// inih gets one trimmed line at a time. Given the whole file it would report only the first error,
// take an indented line for the rest of a value, and file keys under the last good heading.
std::optional<Entry> parse_entry(const std::string& text) {
  const auto keep = [](void* user, const char* section, const char* key, const char* value) {
    auto& entry = static_cast<std::optional<Entry>*>(user)->emplace();
    snprintf(entry.section.data(), entry.section.size(), "%s", section);
    snprintf(entry.key.data(), entry.key.size(), "%s", key);
    snprintf(entry.value.data(), entry.value.size(), "%s", value != nullptr ? value : "");
    return 1;
  };
  std::optional<Entry> entry;
  return ini_parse_string(text.c_str(), keep, &entry) == 0 ? entry : std::nullopt;
}

// Drops the comment, and makes plain the no-break spaces that come with text pasted from a page.
std::string content_of(std::string_view line) {
  std::string content;
  for (size_t i = 0; i < line.size(); ++i) {
    const bool starts_word = content.empty() || content.back() == ' ' || content.back() == '\t';
    if (starts_word && (line[i] == '#' || line[i] == ';')) break;
    const bool is_no_break_space = line.substr(i).starts_with("\xC2\xA0");
    content += is_no_break_space ? ' ' : line[i];
    if (is_no_break_space) ++i;
  }
  return std::string(trim(content));
}

std::optional<Scope> parse_heading(std::string_view line) {
  if (line.front() != '[') return std::nullopt;
  // inih names a section only along with a key in it.
  const auto entry = parse_entry(std::string(line) + "\nkey=");
  if (!entry || line.find(']') != line.size() - 1) return std::nullopt;
  const auto words = split(entry->section.data(), " \t:\"");
  if (words.size() == 1 && lower_case(words[0]) == "global") return Scope{};
  if (words.empty() || words.size() % 2 != 0) return std::nullopt;
  Scope scope;
  for (size_t i = 0; i < words.size(); i += 2) {
    const std::string kind = lower_case(words[i]);
    std::string& pattern = kind == "program" ? scope.program : scope.device;
    const bool is_path = words[i + 1].find('/') != std::string_view::npos;
    if ((kind != "program" && kind != "device") || !pattern.empty() || is_path) return std::nullopt;
    pattern = words[i + 1];
  }
  return scope;
}

std::string in_quotes(std::string_view text) {
  constexpr size_t kShown = 80;
  return std::string("'").append(text.substr(0, kShown)) + (text.size() > kShown ? "...'" : "'");
}

std::string all_keys() {
  std::vector<std::string_view> keys;
  for (const Setting& setting : catalog()) keys.push_back(setting.key);
  return list_of(keys);
}

// A heading that lacks its brackets still ends the section before it.
bool is_heading(std::string_view line) {
  if (line.front() == '[') return true;
  const auto words = split(line, " \t:=\"(){}<>]");
  const std::string first = words.empty() ? "" : lower_case(words[0]);
  return first == "global" || first == "device" || first == "program" ||
         (line.back() == ']' && line.find_first_of("[=") == std::string_view::npos);
}

// Returns nothing, after reporting why, for a section that has to be skipped.
std::optional<Scope> read_heading(std::string_view line, const std::string& origin,
                                  Findings& findings) {
  if (line.size() > kMaxHeadingLength + 2) {
    findings.report(origin, "a heading holds at most " + std::to_string(kMaxHeadingLength) +
                                " characters (shorten a name with *); its section is ignored");
    return std::nullopt;
  }
  auto scope = parse_heading(line);
  if (!scope) {
    findings.report(origin, in_quotes(line) +
                                " is not [global], [device NAME], [program NAME] or [program NAME "
                                "device NAME], with no folder in a name; its section is ignored");
  }
  return scope;
}

void read_assignment(std::string_view line, const Scope& scope, const std::string& origin,
                     Findings& findings) {
  const auto entry = parse_entry(std::string(line.substr(0, kMaxLineLength)));
  const Setting* setting = entry ? find_setting(entry->key.data()) : nullptr;
  if (setting == nullptr) {
    // Without an equals sign, inih may have split the line at a colon of an IPv6 address.
    const bool has_key = entry && (line.find('=') != std::string_view::npos ||
                                   split(entry->key.data(), " \t").size() == 1);
    const std::string reason =
        has_key ? "there is no setting " + in_quotes(entry->key.data()) + "; use " + all_keys()
                : in_quotes(line) + " is not of the form KEY = VALUE";
    if (looks_like_a_restriction(line)) return findings.close_pool(scope, origin, reason);
    findings.report(origin, reason + "; it is ignored");
    return;
  }
  if (setting->safe_value.empty() && names_pool_allow(line)) {
    return findings.close_pool(scope, origin, in_quotes(line) + " holds more than one setting");
  }
  Assignment assignment{setting, entry->value.data(), scope, origin};
  if (line.size() > kMaxLineLength) {
    findings.refuse(std::move(assignment),
                    "a line holds at most " + std::to_string(kMaxLineLength) + " characters");
    return;
  }
  findings.add(std::move(assignment));
}

// For a wrong heading, and for each line under it.
void skip_line(std::string_view line, const std::string& origin, Findings& findings) {
  const auto entry = parse_entry(std::string(line.substr(0, kMaxLineLength)));
  const Setting* setting = entry ? find_setting(entry->key.data()) : nullptr;
  if (setting != nullptr ? names_pool_allow(line) : looks_like_a_restriction(line)) {
    findings.close_pool(std::nullopt, origin, in_quotes(line) + " is in a section that is ignored");
  }
}

// Returns why the file cannot be used, or nothing.
std::optional<std::string> read_text(const std::string& path, std::string& text) {
  // Looked at before it is opened: a pipe or a terminal would block, or lose the program's input.
  struct stat status {};
  if (stat(path.c_str(), &status) != 0) return std::generic_category().message(errno);
  if (!S_ISREG(status.st_mode) && path != "/dev/null") return "it is not a regular file";
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY),
                        std::nothrow);
  if (!file) return std::generic_category().message(errno);
  std::array<char, 1024> block{};
  while (text.size() <= kMaxFileBytes) {
    const ssize_t count = read(file.get(), block.data(), block.size());
    if (count == 0) return std::nullopt;
    if (count < 0 && errno != EINTR) return std::generic_category().message(errno);
    if (count > 0) text.append(block.data(), count);
  }
  return "it is larger than " + format_number(kMaxFileBytes, kBytes);
}

}  // namespace

void Findings::add(Assignment assignment) {
  const Setting& setting = *assignment.setting;
  Values scratch;
  if (assign(setting, assignment.value, scratch)) {
    assignments.push_back(std::move(assignment));
    return;
  }
  const std::string reason = std::string(setting.key) + " cannot be " +
                             in_quotes(assignment.value) + "; use " + setting.codec.choices();
  refuse(std::move(assignment), reason);
}

void Findings::refuse(Assignment assignment, const std::string& reason) {
  assignment.value = assignment.setting->safe_value;
  if (assignment.value.empty()) {
    report(assignment.origin, reason + "; it is ignored");
    return;
  }
  const std::string message = reason + "; it is taken as " + in_quotes(assignment.value);
  fall_back(std::move(assignment), message);
}

void Findings::close_pool(const std::optional<Scope>& scope, const std::string& origin,
                          const std::string& reason) {
  const Setting* setting = find_setting("pool_allow");
  fall_back({setting, std::string(setting->safe_value), scope.value_or(Scope{}), origin, !scope},
            reason + "; to be safe, pool_allow is taken as " + in_quotes(setting->safe_value));
}

// The first such message is shown however many came before it, since it explains a closed pool.
void Findings::fall_back(Assignment assignment, const std::string& message) {
  if (std::exchange(has_fallen_back_, true)) {
    report(assignment.origin, message);
  } else {
    problems.push_back({LogLevel::error, assignment.origin + ": " + message});
  }
  assignments.push_back(std::move(assignment));
}

void Findings::report(const std::string& origin, const std::string& message, LogLevel level) {
  if (problems.size() > kMaxProblems) return;
  const bool full = problems.size() == kMaxProblems;
  problems.push_back({level, origin + ": " + (full ? "more problems follow, not shown" : message)});
}

void parse_settings(std::string_view text, const std::string& path, Findings& findings) {
  if (text.find('\0') != std::string_view::npos) {
    findings.close_pool(std::nullopt, path,
                        "it holds NUL bytes, as UTF-16 does; save it as UTF-8; it is ignored");
    return;
  }
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());
  std::optional<Scope> scope = Scope{};
  for (unsigned number = 1; !text.empty(); ++number) {
    const size_t end = std::min(text.find_first_of("\r\n"), text.size());
    const std::string line = content_of(text.substr(0, end));
    text.remove_prefix(end);
    text.remove_prefix(text.starts_with("\r\n") ? 2 : std::min<size_t>(text.size(), 1));
    if (line.empty()) continue;
    const std::string origin = path + ":" + std::to_string(number);
    if (is_heading(line)) {
      scope = read_heading(line, origin, findings);
    } else if (scope) {
      read_assignment(line, *scope, origin, findings);
    }
    if (!scope) skip_line(line, origin, findings);
  }
}

void read_settings_file(const std::string& path, bool must_exist, Findings& findings) {
  // A link that leads nowhere is a file that cannot be read.
  struct stat status {};
  const bool is_absent = lstat(path.c_str(), &status) != 0 && errno == ENOENT;
  if (is_absent && !must_exist) return;
  std::string text;
  const auto reason = read_text(path, text);
  if (!reason) return parse_settings(text, path, findings);
  const std::string message = "cannot read these settings: " + *reason + "; they are ignored";
  // Only a file that exists can hold a restriction.
  is_absent ? findings.report(path, message) : findings.close_pool(std::nullopt, path, message);
}

}  // namespace verbshim::settings
