#include "tools/outcome.h"

#include <cstdlib>

#include "tools/installation.h"
#include "tools/machine.h"

namespace verbshim::tools {
namespace {

Verdict verdict_of(int error) {
  switch (error) {
    case ENOMEM:
    case EPERM:  // What a limit of zero gives.
      return Verdict::no_locked_memory;
    case ENETUNREACH:
    case EHOSTUNREACH:
      return Verdict::no_route;
    case ETIMEDOUT:
    case ECONNREFUSED:
      return Verdict::no_answer;
    default:
      return Verdict::failed;
  }
}

Outcome classify(const std::function<std::string()>& test) {
  try {
    return {Verdict::passed, test(), {}};
  } catch (const OtherEndGaveUp& error) {
    return {Verdict::abandoned, error.what(), {}};
  } catch (const NoAnswer& error) {
    return {Verdict::no_answer, error.what(), {}};
  } catch (const std::system_error& error) {
    return {verdict_of(error.code().value()), error.what(), {}};
  }
}

}  // namespace

Outcome run_test(const Feature* feature, const std::string& plugin,
                 const std::function<std::string()>& test, unsigned seconds) {
  const ChildResult child = in_child(
      [&] {
        emulate_only(feature);
        setenv("VERBSHIM_LOG", "debug", 1);
        if (feature != nullptr) load_plugin(plugin);
        const Outcome outcome = classify(test);
        return Words{std::to_string(static_cast<int>(outcome.verdict)), outcome.detail};
      },
      seconds);
  if (!child.error.empty()) {
    return {child.timed_out ? Verdict::no_answer : Verdict::failed, child.error, child.log};
  }
  Outcome outcome{static_cast<Verdict>(std::stoi(child.answer.at(0))), child.answer.at(1),
                  child.log};
  if (outcome.passed()) {
    if (feature == nullptr || child.logged(feature->evidence))
      return {Verdict::passed, outcome.detail, {}};
    return {Verdict::failed, "the plugin left the work to the device", child.log};
  }
  // Where the plugin is refused memory, it says by which limit.
  const bool is_locked_memory =
      child.logged("RLIMIT_MEMLOCK") ||
      (outcome.verdict == Verdict::no_locked_memory && !child.logged("verbshim: error"));
  if (is_locked_memory && locked_memory_limit() != kUnlimited) {
    outcome.verdict = Verdict::no_locked_memory;
  } else if (outcome.verdict == Verdict::no_locked_memory) {
    outcome.verdict = Verdict::failed;
  }
  return outcome;
}

}  // namespace verbshim::tools
