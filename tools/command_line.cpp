#include "tools/command_line.h"

namespace verbshim::tools {

std::string wrap(const std::string& text) {
  constexpr size_t kWidth = 80 - kHelpColumn;
  std::string wrapped = text;
  for (size_t start = 0; wrapped.size() - start > kWidth;) {
    const size_t space = wrapped.rfind(' ', start + kWidth);
    if (space == std::string::npos || space < start) break;
    wrapped[space] = '\n';
    start = space + 1;
  }
  return wrapped;
}

CLI::Option* add_number(CLI::App& command, const char* names, int& value, int least, int most,
                        const char* help) {
  return command.add_option(names, value, help)
      ->check(CLI::Range(least, most).description(""))
      ->type_name("N");
}

std::shared_ptr<Format> add_format(CLI::App& command) {
  auto format = std::make_shared<Format>(Format::text);
  command.add_flag_callback(
      "--json", [format] { *format = Format::json; }, "Report in JSON.");
  return format;
}

}  // namespace verbshim::tools
