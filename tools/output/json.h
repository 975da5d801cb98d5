#pragma once

#include <nlohmann/json.hpp>

#include "tools/reports.h"

namespace verbshim::tools {

using Json = nlohmann::ordered_json;

inline constexpr int kIndented = 2;
inline constexpr int kOneLine = -1;

void emit(const Json& json, int indent);

Json or_null(const std::string& text);
Json json_of(const Libibverbs& libibverbs);
Json json_of(const Device& device);
Json json_of(const std::vector<Advice>& problems);

}  // namespace verbshim::tools
