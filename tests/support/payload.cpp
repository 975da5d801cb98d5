#include "tests/support/payload.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <string>

namespace verbshim::test {
namespace {

constexpr size_t kWord = sizeof(uint64_t);

// The SplitMix64 finaliser: a bijection, so different seeds differ in every word.
uint64_t mix(uint64_t value) {
  value = (value ^ (value >> 30)) * 0xbf58476d1ce4e5b9;
  value = (value ^ (value >> 27)) * 0x94d049bb133111eb;
  return value ^ (value >> 31);
}

size_t first_wrong_byte(std::span<const uint8_t> bytes, uint64_t seed, size_t offset) {
  uint8_t expected[1024];
  for (size_t done = 0; done < bytes.size(); done += sizeof expected) {
    const size_t length = std::min(sizeof expected, bytes.size() - done);
    fill_payload({expected, length}, seed, offset + done);
    const uint8_t* actual = bytes.data() + done;
    if (std::memcmp(expected, actual, length) != 0) {
      return done + (std::mismatch(expected, expected + length, actual).first - expected);
    }
  }
  return bytes.size();
}

}  // namespace

void fill_payload(std::span<uint8_t> bytes, uint64_t seed, size_t offset) {
  const uint64_t base = mix(seed + 1);
  uint8_t* out = bytes.data();
  size_t left = bytes.size();
  size_t skip = offset % kWord;
  for (uint64_t index = offset / kWord; left != 0; ++index, skip = 0) {
    const uint64_t word = mix(base + index);
    const size_t length = std::min(kWord - skip, left);
    if (length == kWord) {
      std::memcpy(out, &word, kWord);  // A constant size makes this one store.
    } else {
      std::memcpy(out, reinterpret_cast<const uint8_t*>(&word) + skip, length);
    }
    out += length;
    left -= length;
  }
}

bool is_payload(std::span<const uint8_t> bytes, uint64_t seed, size_t offset) {
  return first_wrong_byte(bytes, seed, offset) == bytes.size();
}

void check_payload(std::span<const uint8_t> bytes, uint64_t seed, size_t offset) {
  const size_t wrong = first_wrong_byte(bytes, seed, offset);
  if (wrong == bytes.size()) return;
  throw std::runtime_error("payload " + std::to_string(seed) + " is wrong at byte " +
                           std::to_string(wrong) + " of " + std::to_string(bytes.size()));
}

}  // namespace verbshim::test
