#include <filesystem>

#include "common/settings/resolve.h"
#include "tools/command_line.h"
#include "tools/run/enable.h"
#include "tools/run/run.h"

namespace verbshim::tools {
namespace {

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

Command add_prefix_command(CLI::App& app, const char* name, const char* help,
                           ExitCode (*execute)(const std::string& prefix)) {
  const auto prefix = std::make_shared<std::string>();
  CLI::App* parser = app.add_subcommand(name, help);
  parser->add_option("PREFIX", *prefix, "Default: the active conda environment.")->type_name("");
  return {parser, [=] { return execute(*prefix); }};
}

}  // namespace

void add_run_commands(CLI::App& app, Commands& commands) {
  const auto request = std::make_shared<RunRequest>();
  const auto take_program = [request](std::vector<std::string> words) {
    if (words.empty()) throw CLI::RequiredError("A program to run");
    request->command = std::move(words);
  };
  commands.push_back({add_run(app, *request), [=] { return run(*request); }, take_program});
  commands.push_back(
      add_prefix_command(app, "enable", "Make a prefix's own libibverbs load the plugin", enable));
  commands.push_back(add_prefix_command(app, "disable", "Undo enable", disable));
}

}  // namespace verbshim::tools
