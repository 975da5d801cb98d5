#include "tools/output/json.h"

#include <cstdio>

namespace verbshim::tools {

void emit(const Json& json, int indent) {
  puts(json.dump(indent, ' ', true, Json::error_handler_t::replace).c_str());
}

Json or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

Json json_of(const Libibverbs& libibverbs) {
  return {{"path", libibverbs.path}, {"private_abi", libibverbs.private_abi}};
}

Json json_of(const Device& device) {
  return {{"name", device.name}, {"transport", device.transport}, {"hardware", device.hardware}};
}

Json json_of(const std::vector<Advice>& problems) {
  Json json = Json::array();
  for (const auto& [problem, remedy] : problems) {
    json.push_back({{"problem", problem}, {"remedy", or_null(remedy)}});
  }
  return json;
}

}  // namespace verbshim::tools
