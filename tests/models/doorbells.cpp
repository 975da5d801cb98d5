// A provider rings a doorbell by a store to a page of the device's. Here that page is inaccessible,
// so the store faults, and the handler carries it out and steps over it. This is for x86-64.
#include <ucontext.h>

#include <csignal>

#include "tests/models/file.h"

namespace model {
namespace {

struct Mapping {
  size_t length;
  Host* host;
  uint64_t offset;
};

// By their start. The fabric's lock guards it. A later mapping of an address replaces the earlier.
std::map<uintptr_t, Mapping>& mappings() {
  static auto& all = *new std::map<uintptr_t, Mapping>;
  return all;
}

struct Store {
  uint64_t value;
  size_t instruction_length;
};

// Knows `mov` from a register to memory, of 32 or 64 bits.
Store decode(const mcontext_t& machine) {
  constexpr std::array kRegisters{REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP,
                                  REG_RSI, REG_RDI, REG_R8,  REG_R9,  REG_R10, REG_R11,
                                  REG_R12, REG_R13, REG_R14, REG_R15};
  constexpr uint8_t kMovToMemory = 0x89;
  const auto* start = reinterpret_cast<const uint8_t*>(machine.gregs[REG_RIP]);
  const uint8_t* code = start;
  const uint8_t rex = bits(*code, 7, 4) == 4 ? *code++ : 0;
  if (*code++ != kMovToMemory) die("a doorbell was rung by an instruction that the model lacks");
  const uint8_t modrm = *code++;
  const uint64_t mode = bits(modrm, 7, 6);
  const uint64_t base = bits(modrm, 2, 0) == 4 ? bits(*code++, 2, 0) : bits(modrm, 2, 0);
  code += mode == 1 ? 1 : mode == 2 || base == 5 ? 4 : 0;
  const uint64_t value = machine.gregs[kRegisters.at(bits(rex, 2, 2) << 3 | bits(modrm, 5, 3))];
  return {bits(rex, 3, 3) != 0 ? value : bits(value, 31, 0), static_cast<size_t>(code - start)};
}

// The fault comes at a known place in the provider, never inside the C library or the model.
void on_fault(int /*signal*/, siginfo_t* fault, void* context) {
  const int saved_errno = errno;
  int cancel_state = 0;
  pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
  const auto address = reinterpret_cast<uintptr_t>(fault->si_addr);
  const std::lock_guard lock(fabric().mutex);
  auto found = mappings().upper_bound(address);
  if (found == mappings().begin() || address - (--found)->first >= found->second.length) {
    // It is a real fault, which now comes again and ends the process.
    signal(SIGSEGV, SIG_DFL);
    return;
  }
  mcontext_t& machine = static_cast<ucontext_t*>(context)->uc_mcontext;
  const Store done = decode(machine);
  machine.gregs[REG_RIP] += static_cast<greg_t>(done.instruction_length);
  const Mapping& mapping = found->second;
  fabric().adapter->ring_doorbell(*mapping.host, mapping.offset + address - found->first,
                                  done.value);
  pthread_setcancelstate(cancel_state, nullptr);
  errno = saved_errno;
}

}  // namespace

void trap_doorbells(Host& host, void* pages, size_t length, uint64_t offset) {
  mappings()[reinterpret_cast<uintptr_t>(pages)] = {length, &host, offset};
  struct sigaction action {};
  action.sa_sigaction = on_fault;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &action, nullptr);
}

}  // namespace model
