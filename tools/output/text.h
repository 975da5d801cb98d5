#pragma once

#include <cstdint>

#include "tools/reports.h"

namespace verbshim::tools {

using Row = std::vector<std::string>;

// Names and messages come from other people. They must not forge a line or drive the terminal,
// so all that is printed here goes through this.
std::string harmless(std::string text);

void print_line(const std::string& text = "");
void print_heading(const std::string& text);
// Columns from `first_number` on are aligned to the right.
void print_table(const std::vector<Row>& rows, const char* indent, size_t first_number = SIZE_MAX);
void print_problems(const std::vector<Advice>& problems);
// One line on stderr, for the command's own failures.
void print_error(const std::string& message);

std::string describe(const Libibverbs& libibverbs);
std::string describe(const Device& device);

}  // namespace verbshim::tools
