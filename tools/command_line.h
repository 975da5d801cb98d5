#pragma once

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <functional>
#include <memory>

#include "tools/exit_code.h"
#include "tools/reports.h"

namespace verbshim::tools {

// Help text is laid out in a column that starts here.
inline constexpr size_t kHelpColumn = 28;

struct Command {
  CLI::App* parser;
  std::function<ExitCode()> execute;
  // For a command that takes a program after "--". It gets those words, which may be none, before
  // `execute` is called, and may throw a CLI::ParseError.
  std::function<void(std::vector<std::string>)> take_program = nullptr;
};

using Commands = std::vector<Command>;

// Each folder's options.cpp adds the commands of that folder.
void add_status_commands(CLI::App& app, Commands& commands);
void add_run_commands(CLI::App& app, Commands& commands);
void add_check_commands(CLI::App& app, Commands& commands);
void add_bench_commands(CLI::App& app, Commands& commands);
void add_stats_commands(CLI::App& app, Commands& commands);

// Breaks help text into lines that fit its column.
std::string wrap(const std::string& text);

CLI::Option* add_number(CLI::App& command, const char* names, int& value, int least, int most,
                        const char* help);

// Adds --json, and returns where the choice will be.
std::shared_ptr<Format> add_format(CLI::App& command);

}  // namespace verbshim::tools
