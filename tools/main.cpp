#include <cstdio>

#include "tools/command_line.h"
#include "tools/output/text.h"

namespace verbshim::tools {
namespace {

// The program's words go round the parser, which would give a meaning to some of them.
std::vector<std::string> program_words(const CLI::App& command, char** separator, char** end) {
  std::vector<std::string> words = command.remaining();
  if (!words.empty() && words[0].starts_with('-')) throw CLI::ExtrasError({words[0]});
  words.insert(words.end(), words.empty() && separator != end ? separator + 1 : separator, end);
  return words;
}

ExitCode print_help(CLI::App& app, const std::string& topic) {
  app.clear();  // Otherwise its help would be that of the command that it has parsed.
  const auto named = app.get_subcommands([&](CLI::App* each) { return each->get_name() == topic; });
  if (!topic.empty() && named.empty()) {
    print_error("there is no command " + topic + " (see verbshim help)");
    return kBadUsage;
  }
  fputs((topic.empty() ? app.help() : named[0]->help(app.get_name())).c_str(), stdout);
  return kSuccess;
}

void add_help(CLI::App& app, Commands& commands) {
  const auto topic = std::make_shared<std::string>();
  CLI::App* parser = app.add_subcommand("help", "Show this help, or that of a command");
  parser->add_option("COMMAND", *topic, "The command to explain.")->type_name("");
  commands.push_back({parser, [&app, topic] { return print_help(app, *topic); }});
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
  Commands commands;
  add_status_commands(app, commands);
  add_run_commands(app, commands);
  add_check_commands(app, commands);
  add_bench_commands(app, commands);
  add_stats_commands(app, commands);
  add_help(app, commands);

  char** const end = argv + argc;
  const bool takes_program = std::ranges::any_of(commands, [&](const Command& command) {
    return command.take_program && argc > 1 && command.parser->get_name() == argv[1];
  });
  char** const separator = takes_program ? std::find(argv, end, std::string_view("--")) : end;
  const Command* chosen = nullptr;
  try {
    app.parse(static_cast<int>(separator - argv), argv);
    for (const Command& command : commands) {
      if (command.parser->parsed()) chosen = &command;
    }
    if (chosen != nullptr && chosen->take_program) {
      chosen->take_program(program_words(*chosen->parser, separator, end));
    }
  } catch (const CLI::Success& request) {
    app.exit(request);
    return kSuccess;
  } catch (const CLI::ParseError& error) {
    print_error(error.what() + std::string(" (see --help)"));
    return kBadUsage;
  }

  if (chosen != nullptr) return chosen->execute();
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
