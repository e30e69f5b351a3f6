// Our own kernels for any GPU from sm80 on, on the current device. A call is one pass, with no
// workspace. Failures throw std::runtime_error.
#pragma once

#include "xla_ffi/kernels/sm80/params.h"
#include "xla_ffi/launch/terms.h"
#include "xla_ffi/runtime/device.h"

namespace jax_fattn::portable {

// What tells one compiled kernel from another.
struct Configuration {
  Pass pass;
  Type type;
  int64_t head_size, value_size;  // Multiples of 8.
  bool is_exact, has_cap, finds_max;
  bool has_cells, asks_mask;  // The second, if cells alone do not say what is hidden.
  hopper::TermKinds terms;
  Tiling tiling;
  bool is_for_hopper = false;  // The pass is dbias, and sm90/dbias runs it.
  bool keeps_remainders = false;

  const char* KernelName() const {
    constexpr const char* kNames[] = {"portable_forward", "portable_dquery", "portable_dkeys",
                                      "portable_dbias"};
    return is_for_hopper ? "hopper_dbias_main" : kNames[pass];
  }

  int SharedBytes(int stages) const {
    const Memory memory = Memory::Of(pass, tiling,
                                     {int(head_size), int(value_size), int(ByteWidth(type)),
                                      terms.has_bias() * int(ByteWidth(terms.bias)),
                                      terms.bias_has_lines, terms.has_kept_keys, asks_mask});
    return memory.fixed + stages * memory.stage;
  }
};

inline Variant VariantOf(const Configuration& c, int architecture) {
  using hopper::Macro;
  const Tiling& tiling = c.tiling;
  return c.terms.Into(
      {c.is_for_hopper ? "xla_ffi/kernels/sm90/dbias/kernels.cu"
                       : "xla_ffi/kernels/sm80/kernels.cu",
       c.is_for_hopper ? "sm_90a" : "sm_" + std::to_string(architecture),
       {std::string("KERNEL_NAME=") + c.KernelName(), Macro("PASS", c.pass),
        hopper::ElementMacro(c.type), Macro("HEAD_SIZE", c.head_size),
        Macro("VALUE_SIZE", c.value_size), Macro("IS_EXACT", c.is_exact),
        Macro("HAS_CAP", c.has_cap), Macro("FINDS_MAX", c.finds_max),
        Macro("KEEPS_REMAINDERS", c.keeps_remainders), Macro("HAS_CELLS", c.has_cells),
        Macro("ASKS_MASK", c.asks_mask), Macro("WARPS", tiling.warps), Macro("SLABS", tiling.slabs),
        Macro("TILE", tiling.tile), Macro("HOLDS_FRAGMENTS", tiling.holds_fragments),
        Macro("BLOCKS", tiling.blocks)},
       {c.KernelName()}});
}

struct Call {
  Configuration configuration;
  Params params;

  // A block with few steps leaves some stages unused, and their room to other blocks.
  int SharedBytes() const {
    const Params& p = params;
    const Configuration& c = configuration;
    const int64_t steps =
        c.pass == kDBias
            ? int64_t{p.sharing.members} * (c.terms.bias_has_lines ? 1 : p.held_tiles.value)
            : int64_t{p.passing_tiles.value} * (c.pass == kDKeys ? p.group.value : 1);
    return c.SharedBytes(Clamp(steps, 1, kStages));
  }

  int64_t Blocks() const {
    const Params& p = params;
    const int64_t each = int64_t{p.held_tiles.value} * p.splits.value;
    if (configuration.pass == kDKeys) return each * p.rows * p.kv_heads;
    if (configuration.pass != kDBias) return each * p.rows * p.heads.value;
    return (configuration.terms.bias_has_lines ? each : p.splits.value) * p.passing_tiles.value *
           p.sharing.matrices;
  }
};

// Writes all of the pass's results, with zeros for tokens that take no part.
void Run(const Call& call, Stream stream);

int64_t CallsRun(Pass pass);  // In this process.

}  // namespace jax_fattn::portable
