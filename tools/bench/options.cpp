#include "tools/hosts/options.h"
#include "tools/bench/bench.h"

namespace verbshim::tools {

void add_bench_commands(CLI::App& app, Commands& commands) {
  const auto request = std::make_shared<BenchRequest>();
  CLI::App* parser =
      app.add_subcommand("bench", "Compare the emulations' speed with the bare device's");
  add_port_options(*parser, request->choice, "Default: the first that is active.");
  CLI::Option* server = add_meeting_options(*parser, request->meeting);
  add_number(*parser, "--rounds", request->rounds, 1, BenchRequest::kMaxRounds,
             "How often each figure is taken. Default: 3.")
      ->excludes(server);
  add_number(*parser, "--milliseconds", request->milliseconds, 1, BenchRequest::kMaxMilliseconds,
             "For how long each time. Default: 300.")
      ->excludes(server);
  const auto format = add_format(*parser);
  commands.push_back({parser, [=] { return benchmark(*request, *format); }});
}

}  // namespace verbshim::tools
