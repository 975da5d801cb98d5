#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace verbshim::test {

// Each seed names an endless pseudo-random byte stream. `offset` is where `bytes` lies in it, for
// messages that are scattered.
void fill_payload(std::span<uint8_t> bytes, uint64_t seed, size_t offset = 0);
bool is_payload(std::span<const uint8_t> bytes, uint64_t seed, size_t offset = 0);
// Throws an error that names the first wrong byte.
void check_payload(std::span<const uint8_t> bytes, uint64_t seed, size_t offset = 0);

}  // namespace verbshim::test
