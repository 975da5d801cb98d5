#include "tests/fabric/node.h"

#include <cstdlib>

namespace verbshim::test {
namespace {

std::string device_name(Site site) {
  if (site == Site::near) return default_device_name();
  const char* name = std::getenv("TEST_PEER_DEVICE");
  return name != nullptr ? name : "sim1";
}

Context open_with(Site site, const Settings& settings) {
  const ScopedEnv reliable("VERBSHIM_RD", "require");
  std::vector<std::unique_ptr<ScopedEnv>> scopes;
  for (const auto& [name, value] : settings) {
    scopes.push_back(std::make_unique<ScopedEnv>(name, value));
  }
  Context context = open_context(device_name(site));
  while (!scopes.empty()) scopes.pop_back();
  return context;
}

}  // namespace

Node::Node(Site site, const Settings& settings) : Device(open_with(site, settings)) {}

Ah Node::route(const ibv_gid& destination) const { return make_ah(destination, gid_index()); }

int gid_index() {
  const char* index = std::getenv("TEST_GID_INDEX");
  return index != nullptr ? std::stoi(index) : kGidIndex;
}

}  // namespace verbshim::test
