#include "tools/output/text.h"

#include <algorithm>
#include <cstdio>

namespace verbshim::tools {

std::string harmless(std::string text) {
  for (size_t i = 0; i < text.size(); ++i) {
    const auto byte = static_cast<unsigned char>(text[i]);
    const bool is_c1 = byte == 0xc2 && (static_cast<unsigned char>(text[i + 1]) & 0xe0U) == 0x80;
    if (is_c1) text[i + 1] = '?';
    if (is_c1 || byte < ' ' || byte == 0x7f) text[i] = '?';
  }
  return text;
}

void print_line(const std::string& text) { puts(harmless(text).c_str()); }

void print_table(const std::vector<Row>& rows, const char* indent, size_t first_number) {
  std::vector<size_t> widths;
  for (const Row& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  for (const Row& row : rows) {
    std::string line = indent;
    for (size_t i = 0; i < row.size(); ++i) {
      const std::string padding(widths[i] - row[i].size(), ' ');
      line.append(i >= first_number ? padding + row[i] : row[i] + padding).append("  ");
    }
    print_line(line.substr(0, line.find_last_not_of(' ') + 1));
  }
}

void print_heading(const std::string& text) {
  print_line();
  print_line(text);
}

void print_problems(const std::vector<Advice>& problems) {
  if (!problems.empty()) print_heading("Problems");
  for (const auto& [problem, remedy] : problems) {
    print_line("  - " + problem);
    if (!remedy.empty()) print_line("    " + remedy);
  }
}

std::string describe(const Libibverbs& libibverbs) {
  return libibverbs.path + ", private ABI " + std::to_string(libibverbs.private_abi);
}

std::string describe(const Device& device) {
  return device.name + ": " + device.transport + ", " + device.hardware;
}

void print_error(const std::string& message) {
  fprintf(stderr, "verbshim: %s\n", harmless(message).c_str());
}

}  // namespace verbshim::tools
