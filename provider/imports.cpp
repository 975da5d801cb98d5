#include "provider/imports.h"

#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <span>

namespace verbshim {
namespace {

static_assert(sizeof(void*) == 8, "only 64-bit ELF with RELA relocations is handled");

uintptr_t page_of(uintptr_t address) {
  return address & ~(static_cast<uintptr_t>(sysconf(_SC_PAGESIZE)) - 1);
}

std::span<const Elf64_Phdr> segments(const dl_phdr_info& object) {
  return {object.dlpi_phdr, object.dlpi_phnum};
}

bool holds(const dl_phdr_info& object, const void* address) {
  return std::ranges::any_of(segments(object), [&](const Elf64_Phdr& segment) {
    return segment.p_type == PT_LOAD &&
           reinterpret_cast<uintptr_t>(address) - (object.dlpi_addr + segment.p_vaddr) <
               segment.p_memsz;
  });
}

bool is_named(const dl_phdr_info& object, std::string_view name) {
  return std::string_view(object.dlpi_name).find(name) != std::string_view::npos;
}

// The loader protects only the whole pages of the RELRO segment.
bool protected_after_loading(const dl_phdr_info& object, uintptr_t address) {
  return std::ranges::any_of(segments(object), [&](const Elf64_Phdr& segment) {
    const uintptr_t start = object.dlpi_addr + segment.p_vaddr;
    return segment.p_type == PT_GNU_RELRO && address >= page_of(start) &&
           address < page_of(start + segment.p_memsz);
  });
}

// A packager who bundles libibverbs puts a hash in its name. The vendors of such a copy may have
// another layout of their tables than the libibverbs that the plugin is linked with.
bool needs_renamed_libibverbs(const Elf64_Dyn* entry, const char* names) {
  for (; entry->d_tag != DT_NULL; ++entry) {
    if (entry->d_tag == DT_NEEDED &&
        std::string_view(&names[entry->d_un.d_val]).starts_with("libibverbs-")) {
      return true;
    }
  }
  return false;
}

// Every kind of relocation against an undefined function stores its plain address.
void collect(const dl_phdr_info& object, std::string_view symbol, std::vector<Import>& imports) {
  const auto dynamic =
      std::ranges::find(segments(object), Elf64_Word{PT_DYNAMIC}, &Elf64_Phdr::p_type);
  if (dynamic == segments(object).end()) return;
  const auto* entries = reinterpret_cast<const Elf64_Dyn*>(object.dlpi_addr + dynamic->p_vaddr);
  const auto value = [&](Elf64_Sxword tag) -> uintptr_t {
    const Elf64_Dyn* entry = entries;
    while (entry->d_tag != DT_NULL && entry->d_tag != tag) ++entry;
    return entry->d_tag == tag ? entry->d_un.d_val : 0;
  };
  // The loader adds the base to these on most machines, but never in the vDSO.
  const auto address = [&](Elf64_Sxword tag) {
    return value(tag) < object.dlpi_addr ? value(tag) + object.dlpi_addr : value(tag);
  };
  const auto* symbols = reinterpret_cast<const Elf64_Sym*>(address(DT_SYMTAB));
  const auto* names = reinterpret_cast<const char*>(address(DT_STRTAB));
  if (symbol.starts_with("verbs_") && needs_renamed_libibverbs(entries, names)) return;
  for (const auto& [table, size] : {std::pair(DT_JMPREL, DT_PLTRELSZ), {DT_RELA, DT_RELASZ}}) {
    // The many relative relocations come first, and name no symbol.
    const std::span all(reinterpret_cast<const Elf64_Rela*>(address(table)),
                        value(size) / sizeof(Elf64_Rela));
    for (const Elf64_Rela& relocation : all.subspan(table == DT_RELA ? value(DT_RELACOUNT) : 0)) {
      const Elf64_Sym& named = symbols[ELF64_R_SYM(relocation.r_info)];
      if (named.st_shndx != SHN_UNDEF || names[named.st_name] != symbol.front() ||
          symbol != &names[named.st_name]) {
        continue;
      }
      const uintptr_t slot = object.dlpi_addr + relocation.r_offset;
      imports.push_back({reinterpret_cast<void**>(slot), protected_after_loading(object, slot)});
    }
  }
}

// Stops when `visit` returns true. An exception waits until the loader's lock is released.
template <typename Visit>
void for_each_object(Visit visit) {
  struct Walk {
    Visit& visit;
    std::exception_ptr error;
  } walk{visit, {}};
  dl_iterate_phdr(
      [](dl_phdr_info* object, size_t, void* data) {
        auto& state = *static_cast<Walk*>(data);
        try {
          return state.visit(*object) ? 1 : 0;
        } catch (const std::exception&) {
          state.error = std::current_exception();
          return 1;
        }
      },
      &walk);
  if (walk.error) std::rethrow_exception(walk.error);
}

}  // namespace

bool Import::redirect(void* target) const {
  if (*slot == target) return true;
  void* page = reinterpret_cast<void*>(page_of(reinterpret_cast<uintptr_t>(slot)));
  if (read_only && mprotect(page, 1, PROT_READ | PROT_WRITE) != 0) return false;
  std::atomic_ref(*slot).store(target);
  if (read_only) mprotect(page, 1, PROT_READ);
  return true;
}

std::vector<Import> find_imports(std::string_view symbol, const void* address,
                                 std::string_view name) {
  std::vector<Import> imports;
  for_each_object([&](const dl_phdr_info& object) {
    if ((address == nullptr || holds(object, address)) && is_named(object, name))
      collect(object, symbol, imports);
    return false;
  });
  return imports;
}

bool loaded_earlier(std::string_view name, const void* address) {
  bool found = false;
  for_each_object([&](const dl_phdr_info& object) {
    if (holds(object, address)) return true;
    return found = is_named(object, name);
  });
  return found;
}

}  // namespace verbshim
