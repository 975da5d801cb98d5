#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <climits>
#include <cstdio>
#include <filesystem>

#include "common/settings/resolve.h"
#include "tools/reports.h"

namespace verbshim::tools {
namespace {

// Help text is laid out in a column that starts here.
constexpr size_t kHelpColumn = 28;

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

void add_setting(CLI::App& command, const settings::Setting& setting, RunRequest& request) {
  std::string name = "--" + std::string(setting.key);
  std::replace(name.begin(), name.end(), '_', '-');
  const auto keep = [&setting, &request, name](const std::string& value) {
    settings::Values scratch;
    if (!settings::assign(setting, value, scratch)) {
      throw CLI::ValidationError(name + " cannot be '" + value + "'; use " +
                                 setting.codec.choices());
    }
    request.variables.emplace_back(settings::variable_of(setting), value);
  };
  const std::string help =
      wrap(std::string(setting.help)) + "\n" + wrap("Use " + setting.codec.choices() + ".");
  command.add_option_function<std::string>(name, keep, help)->type_name("VALUE");
}

CLI::App* add_run(CLI::App& app, RunRequest& request) {
  CLI::App* command = app.add_subcommand("run", "Run the program after -- with the plugin");
  command->prefix_command();
  command
      ->add_option_function<std::string>(
          "--config",
          [&request](const std::string& path) {
            // Absolute, because the program may change its folder before it opens a device.
            request.variables.emplace_back(settings::kFileVariable,
                                           std::filesystem::absolute(path));
          },
          "Read this settings file.")
      ->check(CLI::Validator(CLI::ExistingFile).description(""))
      ->type_name("FILE");
  for (const settings::Setting& setting : settings::catalog())
    add_setting(*command, setting, request);
  return command;
}

CLI::App* add_status(CLI::App& app, StatusRequest& request) {
  CLI::App* command =
      app.add_subcommand("status", "Show whether the plugin loads and what it emulates");
  command->add_option("-d,--device", request.device, "Only this device.")->type_name("NAME");
  command->add_option("--program", request.program, "As this program would find things.")
      ->type_name("NAME");
  return command;
}

CLI::Option* add_number(CLI::App& command, const char* names, int& value, int least, int most,
                        const char* help) {
  return command.add_option(names, value, help)
      ->check(CLI::Range(least, most).description(""))
      ->type_name("N");
}

CLI::App* add_check(CLI::App& app, CheckRequest& request) {
  CLI::App* command = app.add_subcommand("check", "Test each emulated feature in loopback");
  command->add_option("-d,--device", request.device, "Only this device.")->type_name("NAME");
  add_number(*command, "-i,--port", request.port, 1, UINT8_MAX, "Default: the first active port.");
  add_number(*command, "-g,--gid-index", request.gid_index, 0, UINT8_MAX,
             "Default: a RoCE v2 address if there is one.");
  return command;
}

CLI::App* add_stats(CLI::App& app, StatsRequest& request) {
  CLI::App* command = app.add_subcommand("stats", "Show the counters of running programs");
  add_number(*command, "PID", request.pid, 1, INT_MAX, "Only this process.");
  CLI::Option* watch = command->add_flag("-w,--watch", request.watch, "Report again and again.");
  add_number(*command, "--interval", request.interval_seconds, 1, 86400,
             "Seconds between reports. Default: 1.")
      ->needs(watch);
  add_number(*command, "--count", request.count, 1, INT_MAX, "Stop after this many reports.")
      ->needs(watch);
  return command;
}

// The program's words go round the parser, which would give a meaning to some of them.
std::vector<std::string> program_words(const CLI::App& command, char** separator, char** end) {
  std::vector<std::string> words = command.remaining();
  if (!words.empty() && words[0].starts_with('-')) throw CLI::ExtrasError({words[0]});
  words.insert(words.end(), words.empty() && separator != end ? separator + 1 : separator, end);
  if (words.empty()) throw CLI::RequiredError("A program to run");
  return words;
}

ExitCode dispatch(int argc, char** argv) {
  CLI::App app("SRQ, XRC and reliable datagrams for RDMA adapters that lack them.", "verbshim");
  app.get_formatter()->column_width(kHelpColumn);
  app.set_version_flag("--version", "verbshim " VERBSHIM_VERSION);
  app.require_subcommand(0, 1);
  app.footer(
      "Exit status: 0 all is well, 1 a fault was found, 2 wrong usage, 3 no such device\n"
      "or counters. run gives the program's, or 125 to 127 if it cannot be started.\n"
      "See verbshim(1), verbshim.conf(5) and verbshim(7).");
  StatusRequest status_request;
  RunRequest run_request;
  CheckRequest check_request;
  StatsRequest stats_request;
  CLI::App* status_command = add_status(app, status_request);
  CLI::App* run_command = add_run(app, run_request);
  CLI::App* check_command = add_check(app, check_request);
  CLI::App* stats_command = add_stats(app, stats_request);
  bool json = false;
  for (CLI::App* command : {status_command, check_command, stats_command}) {
    command->add_flag("--json", json, "Report in JSON.");
  }

  char** const end = argv + argc;
  const bool runs = argc > 1 && argv[1] == std::string_view("run");
  char** const separator = runs ? std::find(argv, end, std::string_view("--")) : end;
  try {
    app.parse(static_cast<int>(separator - argv), argv);
    if (*run_command) run_request.command = program_words(*run_command, separator, end);
  } catch (const CLI::Success& request) {
    app.exit(request);
    return kSuccess;
  } catch (const CLI::ParseError& error) {
    print_error(error.what() + std::string(" (see --help)"));
    return kBadUsage;
  }

  const Format format = json ? Format::json : Format::text;
  if (*status_command) return status(status_request, format);
  if (*run_command) return run(run_request);
  if (*check_command) return check(check_request, format);
  if (*stats_command) return stats(stats_request, format);
  fputs(app.help().c_str(), stderr);
  return kBadUsage;
}

}  // namespace
}  // namespace verbshim::tools

int main(int argc, char** argv) {
  using namespace verbshim::tools;
  try {
    const ExitCode code = dispatch(argc, argv);
    if (fflush(stdout) == 0 && ferror(stdout) == 0) return code;
    print_error("cannot write the report");
  } catch (const std::exception& error) {
    print_error(error.what());
  }
  return kFaultFound;
}
