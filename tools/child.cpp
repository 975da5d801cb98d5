#include "tools/child.h"

#include <sys/mman.h>
#include <sys/wait.h>

#include <csignal>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <sstream>

#include "common/descriptor.h"
#include "common/settings/values.h"

namespace verbshim::tools {
namespace {

// Sends the error, then the answer, each word ended by a NUL.
[[noreturn]] void be_child(const std::function<Words()>& job, unsigned seconds, int results,
                           int log) {
  dup2(log, STDOUT_FILENO);
  dup2(log, STDERR_FILENO);
  setenv("VERBSHIM_LOG_TO", "stderr", 1);  // The parent reads the plugin's log.
  signal(SIGALRM, SIG_DFL);
  alarm(seconds);
  Words words;
  try {
    words = job();
    words.insert(words.begin(), "");
  } catch (const std::exception& error) {
    words = {error.what()};
  }
  for (const std::string& word : words) dprintf(results, "%s%c", word.c_str(), '\0');
  _exit(0);
}

std::string describe_death(int status, unsigned seconds) {
  if (WIFEXITED(status)) return "a library ended the process";
  if (WTERMSIG(status) != SIGALRM) return std::string("crashed: ") + strsignal(WTERMSIG(status));
  return "no answer within " + std::to_string(seconds) + " s";
}

}  // namespace

bool ChildResult::logged(std::string_view text) const {
  return std::any_of(log.begin(), log.end(),
                     [&](const std::string& line) { return line.find(text) != line.npos; });
}

ChildResult in_child(const std::function<Words()>& job, unsigned seconds) {
  const Descriptor results(memfd_create("results", MFD_CLOEXEC));
  const Descriptor log(memfd_create("log", MFD_CLOEXEC));
  signal(SIGCHLD, SIG_DFL);  // If our own parent ignores it, there would be no status to wait for.
  fflush(nullptr);
  const pid_t child = fork();
  if (child < 0) fail("fork", errno);
  if (child == 0) be_child(job, seconds, results.get(), log.get());
  int status = 0;
  if (waitpid(child, &status, 0) < 0) fail("waitpid", errno);

  ChildResult result;
  const std::string lines = contents("/proc/self/fd/" + std::to_string(log.get()));
  for (const auto line : settings::split(lines, "\n")) result.log.emplace_back(line);
  const std::string words = contents("/proc/self/fd/" + std::to_string(results.get()));
  if (status != 0 || words.empty()) {
    result.error = describe_death(status, seconds);
    result.timed_out = WIFSIGNALED(status) && WTERMSIG(status) == SIGALRM;
    return result;
  }
  result.error = words.substr(0, words.find('\0'));
  for (size_t at = result.error.size() + 1; at < words.size();) {
    at += result.answer.emplace_back(&words[at]).size() + 1;
  }
  return result;
}

std::string contents(const std::string& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

void fail(const std::string& what, int error) {
  throw std::system_error(error, std::generic_category(), what);
}

}  // namespace verbshim::tools
