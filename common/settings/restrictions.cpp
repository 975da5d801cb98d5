#include "common/settings/restrictions.h"

#include <numeric>

#include "common/settings/values.h"

namespace verbshim::settings {
namespace {

constexpr std::string_view kPunctuation = " \t=,;\"'[](){}<>";

std::string letters_of(std::string_view text) {
  std::string letters = lower_case(text);
  std::erase_if(letters, [](char c) { return c < 'a' || c > 'z'; });
  return letters;
}

// The fewest letters to add, drop or change so that `word` is somewhere in `text`.
size_t distance_within(std::string_view text, std::string_view word) {
  std::vector<size_t> costs(word.size() + 1);  // For each prefix of the word, ending here.
  std::iota(costs.begin(), costs.end(), 0);
  size_t least = costs.back();
  for (const char letter : text) {
    size_t diagonal = 0;
    for (size_t i = 1; i < costs.size(); ++i) {
      const size_t changed = diagonal + (word[i - 1] == letter ? 0 : 1);
      diagonal = std::exchange(costs[i], std::min({changed, costs[i] + 1, costs[i - 1] + 1}));
    }
    least = std::min(least, costs.back());
  }
  return least;
}

bool holds_an_address(std::string_view text) {
  const auto is_address = [](std::string_view word) {
    const auto ends = word.find('/');
    return word.find_first_of(".:") < ends && parse_subnets(word.substr(0, ends)).has_value();
  };
  const std::string lower = lower_case(text);
  return std::ranges::any_of(split(lower, kPunctuation), is_address);
}

bool admits_everybody(std::string_view text) {
  const auto words = split(text, " \t=:\"'");
  return !words.empty() && lower_case(words.back()) == "any" && !holds_an_address(text);
}

}  // namespace

bool names_pool_allow(std::string_view text) {
  constexpr size_t kMaxSlips = 2;
  return distance_within(letters_of(text), "poolallow") <= kMaxSlips && !admits_everybody(text);
}

bool looks_like_a_restriction(std::string_view text) {
  if (names_pool_allow(text) || holds_an_address(text)) return true;
  const auto is_telling = [](std::string_view word) {
    return word.starts_with("allow") || word == "deny";
  };
  const std::string lower = lower_case(text);
  return std::ranges::any_of(split(lower, " \t=:_-"), is_telling) && !admits_everybody(text);
}

}  // namespace verbshim::settings
