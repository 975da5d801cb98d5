#include "provider/op_layout.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <utility>
#include <vector>

namespace verbshim {
namespace {

constexpr size_t kMaxOps = 192;
// Where later releases' verbs_context has reg_mr_ex, in pointers.
constexpr ptrdiff_t kRegMrExBeforeQueryPort = 3;

using AnyOp = long (*)();
using Table = std::array<AnyOp, kMaxOps>;

int last_called = -1;

template <size_t kNumber>
long numbered() {
  last_called = kNumber;
  return 0;
}

template <size_t... kNumber>
constexpr Table number_all(std::index_sequence<kNumber...> /*all*/) {
  return {numbered<kNumber>...};
}

constexpr Table kNumbered = number_all(std::make_index_sequence<kMaxOps>());

}  // namespace

// libibverbs takes a verbs_context by its start, and newer ones have more fields in front.
class OpLayout::Scratch {
 public:
  static constexpr ptrdiff_t kMaxGrowth = 64;

  explicit Scratch(SetOps set_ops) {
    // The place of `priv` is what is not known yet, so every field points at the private part.
    std::ranges::fill(words_, private_part_.data());
    view(0);
    set_ops(ours_, kNumbered.data());
  }

  // Supposes that the library's struct has `growth` more pointers than that of our headers.
  void view(ptrdiff_t growth) {
    ours_ = reinterpret_cast<verbs_context*>(&words_[kMaxGrowth + growth]);
  }
  verbs_context& get() { return *ours_; }

  template <typename Field>
  static int slot_in(Field field) {
    AnyOp op = nullptr;
    memcpy(&op, &field, sizeof(op));
    const auto* found = std::ranges::find(kNumbered, op);
    return found != kNumbered.end() ? static_cast<int>(found - kNumbered.begin()) : kAbsent;
  }

  // Which op a public function calls when its first argument is an object of this context.
  int slot_behind(void* library, const char* function, void* object) {
    ours_->context.abi_compat = __VERBS_ABI_IS_EXTENDED;
    const auto call =
        reinterpret_cast<long (*)(void*, void*, long, long, long, long)>(dlsym(library, function));
    ibv_ece argument{.vendor_id = 1, .options = 0, .comp_mask = 0};
    last_called = kAbsent;
    if (call != nullptr) call(object, &argument, 0, 0, 0, 0);
    return last_called;
  }

 private:
  std::array<void*, 2 * kMaxGrowth + sizeof(verbs_context) / sizeof(void*)> words_{};
  std::array<void*, 2 * kMaxOps> private_part_{};
  verbs_context* ours_ = nullptr;
};

std::optional<OpLayout> OpLayout::probe(void* library, SetOps set_ops) {
  const auto scratch = std::make_unique<Scratch>(set_ops);
  const auto in = [](auto field) { return Scratch::slot_in(field); };

  // The table is in name order, which gives the three data verbs consecutive numbers.
  ptrdiff_t growth = -Scratch::kMaxGrowth;
  for (; growth < Scratch::kMaxGrowth; ++growth) {
    scratch->view(growth);
    const ibv_context_ops& ops = scratch->get().context.ops;
    if (in(ops.poll_cq) != kAbsent && in(ops.post_recv) == in(ops.poll_cq) + 1 &&
        in(ops.post_send) == in(ops.poll_cq) + 2) {
      break;
    }
  }
  if (growth == Scratch::kMaxGrowth) return std::nullopt;

  OpLayout layout;
  layout.set_ops_ = set_ops;
  layout.growth_ = growth;
  Slots& slots = layout.slots_;
  verbs_context& context = scratch->get();
  // Most ops have a public field of their name, in one of three forms.
#define VERBSHIM_FIND(name, result, parameters)                                    \
  slots.name = [&](auto& all, auto& ops) {                                         \
    if constexpr (requires { ops._compat_##name; }) return in(ops._compat_##name); \
    if constexpr (requires { ops.name; }) return in(ops.name);                     \
    if constexpr (requires { all.name; }) return in(all.name);                     \
    return kAbsent;                                                                \
  }(context, context.context.ops);
  VERBSHIM_OPS(VERBSHIM_FIND)
#undef VERBSHIM_FIND
  slots.create_flow = in(context.ibv_create_flow);

  // Ops with no public field, by their neighbours in name order.
  if (slots.create_flow == slots.create_cq + 2) slots.create_cq_ex = slots.create_cq + 1;
  if (in(context.query_rt_values) == slots.query_qp + 2) {
    slots.query_qp_data_in_order = slots.query_qp + 1;
  }
  const ptrdiff_t words_in_front =
      growth + static_cast<ptrdiff_t>(offsetof(verbs_context, query_port) / sizeof(void*));
  if (words_in_front >= kRegMrExBeforeQueryPort) {
    slots.reg_mr_ex =
        in(*(reinterpret_cast<AnyOp*>(&context.query_port) - kRegMrExBeforeQueryPort));
    if (slots.reg_mr_ex != slots.reg_mr + 1) return std::nullopt;
  }

  // And by the public functions that call them. Each verbs object begins with its context.
  std::array<ibv_context*, 64> object{};
  object.fill(&context.context);
  const auto behind = [&](const char* function) {
    return scratch->slot_behind(library, function, object.data());
  };
  slots.free_context = scratch->slot_behind(library, "ibv_close_device", &context.context);
  slots.import_mr = behind("ibv_import_mr");
  slots.qp_attach_comp_cntr = behind("ibv_qp_attach_comp_cntr");
  slots.query_ece = behind("ibv_query_ece");
  slots.reg_dmabuf_mr = behind("ibv_reg_dmabuf_mr");
  slots.set_ece = behind("ibv_set_ece");
  slots.unimport_mr = behind("ibv_unimport_mr");
  if (behind("ibv_destroy_qp") != slots.destroy_qp) return std::nullopt;

  // Only ops that came after release 34 may be absent, and no two may share a slot.
  const std::array later{slots.qp_attach_comp_cntr, slots.query_qp_data_in_order, slots.reg_mr_ex};
  const auto allowed_absent = std::ranges::count(later, kAbsent);
  std::vector<int> found;
#define VERBSHIM_COLLECT(name, result, parameters) found.push_back(slots.name);
  VERBSHIM_OPS(VERBSHIM_COLLECT)
#undef VERBSHIM_COLLECT
  if (std::cmp_not_equal(std::erase(found, kAbsent), allowed_absent)) return std::nullopt;
  std::ranges::sort(found);
  if (std::ranges::adjacent_find(found) != found.end()) return std::nullopt;
  return layout;
}

DeviceOps OpLayout::read(const void* table) const {
  DeviceOps ops;
#define VERBSHIM_READ(name, result, parameters) \
  if (slots_.name != kAbsent)                   \
    memcpy(&ops.name, static_cast<const AnyOp*>(table) + slots_.name, sizeof(AnyOp));
  VERBSHIM_OPS(VERBSHIM_READ)
#undef VERBSHIM_READ
  return ops;
}

void OpLayout::write(ibv_context* context, const DeviceOps& ops) const {
  Table table{};
#define VERBSHIM_WRITE(name, result, parameters) \
  if (slots_.name != kAbsent) memcpy(&table[slots_.name], &ops.name, sizeof(AnyOp));
  VERBSHIM_OPS(VERBSHIM_WRITE)
#undef VERBSHIM_WRITE
  void** ours =
      reinterpret_cast<void**>(context) - offsetof(verbs_context, context) / sizeof(void*);
  set_ops_(reinterpret_cast<verbs_context*>(ours - growth_), table.data());
}

ibv_context* OpLayout::context_of(verbs_context* start) const {
  return &reinterpret_cast<verbs_context*>(reinterpret_cast<void**>(start) + growth_)->context;
}

std::optional<ExtendedFlag> probe_extended_flag(size_t room) {
  constexpr size_t kBeyondAnyRelease = 1024;
  std::vector<uint32_t> qp(kBeyondAnyRelease);
  for (size_t word = offsetof(ibv_qp_ex, wr_abort) / 4; word < room / 4; ++word) {
    for (uint32_t bit = 1; bit != 0; bit <<= 1) {
      qp[word] = bit;
      if (ibv_qp_to_qp_ex(reinterpret_cast<ibv_qp*>(qp.data())) != nullptr) {
        return ExtendedFlag{.offset = word * 4, .bit = bit};
      }
    }
    qp[word] = 0;
  }
  return std::nullopt;
}

}  // namespace verbshim
