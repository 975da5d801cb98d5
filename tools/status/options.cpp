#include <climits>

#include "tools/command_line.h"
#include "tools/status/status.h"

namespace verbshim::tools {

void add_status_commands(CLI::App& app, Commands& commands) {
  const auto request = std::make_shared<StatusRequest>();
  const auto file = std::make_shared<std::string>();
  const auto pid = std::make_shared<int>();
  CLI::App* parser =
      app.add_subcommand("status", "Show whether the plugin loads and what it emulates");
  parser->footer("With -- PROGRAM at the end: with that program's libraries. It is not run.");
  CLI::Option* device =
      parser->add_option("-d,--device", request->device, "Only this device.")->type_name("NAME");
  CLI::Option* section =
      parser->add_option("--program", request->program, "With this name's [program] sections.")
          ->type_name("NAME");
  CLI::Option* process =
      add_number(*parser, "--pid", *pid, 1, INT_MAX, "Only the settings that this process loaded.")
          ->excludes(device, section);
  CLI::Option* check_config =
      parser->add_option("--check-config", *file, "Only look for mistakes in this settings file.")
          ->type_name("FILE")
          ->excludes(device, section, process);
  const auto format = add_format(*parser);

  const auto take_program = [=](std::vector<std::string> words) {
    if (words.empty()) return;
    for (const CLI::Option* alone : {process, check_config}) {
      if (*alone) throw CLI::ExcludesError(alone->get_name(), "a program");
    }
    if (words[0].empty()) throw CLI::RequiredError("A program's name");
    request->target = words[0];
    if (!*section) request->program = words[0].substr(words[0].rfind('/') + 1);
  };
  const auto execute = [=] {
    if (*process) return process_status(*pid, *format);
    if (*check_config) return check_settings_file(*file, *format);
    return status(*request, *format);
  };
  commands.push_back({parser, execute, take_program});
}

}  // namespace verbshim::tools
