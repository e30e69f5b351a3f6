// The families of our own kernels. Each launches a problem on the current device, and writes all of
// its results, also for tokens that take no part. Failures throw std::exception.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "xla_ffi/launch/problem.h"
#include "xla_ffi/runtime/compiler.h"
#include "xla_ffi/runtime/workspace.h"

namespace jax_fattn {

inline constexpr int kHopper = 90;

struct Family {
  bool needs_hopper;
  std::vector<Variant> (*variants)(const Problem& problem, int architecture);
  void (*launch)(const Problem& problem, Stream stream, const Workspace& workspace);
};
extern const Family kHopperForward, kHopperBackward, kHopperDecode, kHopperDBias, kHopperLists;
extern const Family kHopperTangents, kPortableTangents;
extern const Family kPortable, kPortableDecode, kMaskCells;

// Rows never need more workspace together than apart, so one row's size serves any shard.
size_t ForwardBytes(const Shape& shape, int slots);
size_t EightBitBytes(const Shape& shape);  // Nor do key/value heads need more of this.
size_t DecodeBytes(const Shape& shape, int64_t slots);
int64_t FixedDecodeSlots(const Shape& shape);
size_t ListBytes(const Shape& shape);  // This one is for all the rows together.
int ListSharedBytes(const Shape& shape);
size_t PortableBytes(const Shape& shape, int64_t splits);
int PortableSharedBytes(const Config& config, int stages);
int PortableDecodeSharedBytes(const Config& config);
// A config may ask for the PTX of an older GPU, which the driver then compiles for this one.
std::string PortableArchitecture(const Config& config, int device);

// The Hopper kernel for dbias has the parameters and the work tiles of the portable one.
portable::Params PortableParams(const Problem& problem, portable::Pass pass, int held, int tile);
int PortableBlocks(const portable::Params& p, portable::Pass pass);
void ZeroTermGradients(const Problem& problem, Stream stream);
void ZeroSpareCopies(const Problem& problem, Stream stream);

inline void RequireCountable(int64_t count) {
  if (count > 1 << 30)  // The kernels count in 32 bits.
    throw std::invalid_argument("a device's share has over 2**30 vectors. Split the call");
}

// Each launch ends with this. Tests read the counts, and their stand-in computes the results here.
void NoteLaunch(const std::string& kernel, const Problem& problem);
std::map<std::string, int64_t> CountLaunches();

}  // namespace jax_fattn
