#include <CLI/CLI.hpp>  // From release 2.6 on, App.hpp leaves out AsNumberWithUnit.
#include <climits>

#include "tools/command_line.h"
#include "tools/stats/stats.h"

namespace verbshim::tools {
namespace {

// Turns a time with a unit into seconds, or says what is wrong with it.
std::string convert_interval(std::string& text) {
  static const CLI::AsNumberWithUnit to_seconds(std::map<std::string, double>{
      {"ms", 0.001}, {"s", 1}, {"sec", 1}, {"m", 60}, {"min", 60}, {"h", 3600}});
  const std::string typed = text;
  double seconds = 0;
  try {
    if (to_seconds(text).empty()) seconds = strtod(text.c_str(), nullptr);
  } catch (const CLI::ValidationError&) {
    // One message serves every kind of mistake.
  }
  if (seconds >= 0.01 && seconds <= 86400) return "";
  return "'" + typed + "' is not a time from 10ms to 24h, such as 0.5, 500ms, 1s or 5min";
}

CLI::App* add_stats(CLI::App& app, StatsRequest& request) {
  CLI::App* command = app.add_subcommand("stats", "Show the counters of running programs");
  add_number(*command, "PID", request.pid, 1, INT_MAX, "Only this process.");
  CLI::Option* watch = command->add_flag("-w,--watch", request.watch, "Report again and again.");
  command
      ->add_option("--interval", request.interval_seconds,
                   "Between reports, such as 0.5 or 2s. Default: 1s.")
      ->transform(CLI::Validator(convert_interval, ""))
      ->type_name("TIME")
      ->needs(watch);
  add_number(*command, "--count", request.count, 1, INT_MAX, "Stop after this many reports.")
      ->needs(watch);
  return command;
}

}  // namespace

void add_stats_commands(CLI::App& app, Commands& commands) {
  const auto request = std::make_shared<StatsRequest>();
  CLI::App* parser = add_stats(app, *request);
  const auto format = add_format(*parser);
  parser->add_flag("--prometheus", request->prometheus, "Report in Prometheus' text format.")
      ->excludes("--json", "--watch");
  commands.push_back({parser, [=] { return stats(*request, *format); }});
}

}  // namespace verbshim::tools
