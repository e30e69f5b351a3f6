// The workspace and the launches of Hopper's kernels for lists of keys.
#include <algorithm>
#include <cstring>

#include "xla_ffi/launch/families.h"
#include "xla_ffi/runtime/arena.h"
#include "xla_ffi/runtime/kernels.h"

namespace jax_fattn {

namespace hopper::lists {
namespace {

// A launch takes more chunks and pairs while their shares or slots stay within so many bytes, or
// within twice the query's up to the second.
constexpr int64_t kLeastLaunchBytes = 256 << 20, kMostLaunchBytes = 1 << 30;
constexpr int64_t kStepsOfARun = 16, kMostWaves = 8;

// How a call is cut into launches.
struct Cut {
  explicit Cut(const Shape& given)
      : shape(given),
        tiling{int(given.head_size), int(given.value_size), int(given.group),
               given.config["KEY_TILE"], given.config["STAGES"]},
        is_latent(given.config["SHARES_POOL"]),
        is_backward(given.config.Text("PASS") == "backward"),
        is_ordered(given.config["IS_ORDERED"]),
        adds_dquery(given.config["ADDS_DQUERY"]),
        has_fine_shares(given.config["HAS_FINE_SHARES"]),
        block_size(std::max(given.config["BLOCK_SIZE"], 1)) {}

  int64_t pairs() const { return shape.rows * shape.kv_heads; }
  int64_t units() const { return is_latent ? CeilDiv<int64_t>(shape.group, kRows) : 1; }
  int64_t chunk_entries() const { return shape.chunk_tokens * shape.list_entries; }
  int64_t sum_width() const { return tiling.head_width() + !is_latent * tiling.value_width(); }
  int64_t summed_keys() const { return CeilDiv(shape.kv_len, block_size) * block_size; }
  int64_t sum_bytes() const { return is_backward * pairs() * summed_keys() * sum_width() * 4; }
  int64_t chunks() const { return CeilDiv(shape.q_len, shape.chunk_tokens); }
  int64_t vectors() const { return shape.rows * shape.q_len * shape.heads(); }
  int64_t query_sum_bytes() const {
    return adds_dquery * CeilDiv<int64_t>(vectors(), 2) * CeilDiv<int64_t>(shape.head_size, 16) *
           128;
  }
  int64_t share_words() const {
    return CeilDiv<int64_t>(is_backward ? shape.head_size : shape.value_size, 32) * 4;
  }
  bool has_shares() const { return !is_latent && !adds_dquery; }

  int64_t MostChunks() const {
    const int64_t words = (1 + has_fine_shares) * share_words() + 1;
    const int64_t of_entry = is_latent ? is_ordered * units() * sum_width() * 4
                                       : has_shares() * shape.group * words * 16;
    const int64_t bytes =
        Clamp(4 * vectors() * shape.head_size, kLeastLaunchBytes, kMostLaunchBytes);
    return of_entry ? std::max<int64_t>(bytes / (of_entry * chunk_entries()), 1)
                    : pairs() * chunks();
  }
  // Two chunks of one pair may name one key, so an ordered launch has only one.
  int64_t ChunksOfALaunch() const {
    return is_ordered ? 1 : CeilDiv(chunks(), CeilDiv(chunks(), MostChunks()));
  }
  int64_t PairsOfALaunch() const { return Clamp(MostChunks() / ChunksOfALaunch(), 1, pairs()); }
  int64_t EntriesOfALaunch() const {
    return PairsOfALaunch() * ChunksOfALaunch() * chunk_entries();
  }

  // Runs are long, since each loads and adds to its own keys, but there are several waves of them.
  int64_t RunEntries() const {
    const int64_t entries = EntriesOfALaunch();
    const int64_t resident = shape.multiprocessors * shape.config["BLOCKS"];
    const int64_t steps = entries / tiling.step_entries();
    const int64_t waves = Clamp(steps / (resident * kStepsOfARun), 1, kMostWaves);
    return std::min<int64_t>(CeilDiv(entries, resident * waves), tiling.most_run_entries());
  }

  // Points `p` into the workspace, and returns the size of that.
  size_t LayOut(void* workspace, Params& p) const {
    Arena arena(workspace);
    const int64_t entries = EntriesOfALaunch();
    int64_t slots = entries * units();
    if (is_latent) {
      const int64_t items = std::min(pairs() * shape.q_len * units(), shape.multiprocessors);
      const int64_t tiles = shape.config["FINDS_KEY_WEIGHTS"] * shape.list_entries / kRows;
      p.kept = arena.Take<Word>(items * tiles * kKeptWords * 128);
    } else {
      p.run_entries = RunEntries(), p.runs = CeilDiv<int64_t>(chunk_entries(), p.run_entries);
      slots = PairsOfALaunch() * p.runs;
      const int64_t shares = has_shares() * entries * shape.group;
      p.shares = arena.Take<Word>(shares * share_words());
      p.fine_shares = arena.Take<Word>(has_fine_shares * shares * share_words());
      p.share_scalars = arena.Take<ForwardShare>(shares);
      p.normalizers = arena.Take<Normalizer>(shares / shape.list_entries);
    }
    p.query_sums = arena.Take<float>(query_sum_bytes() / 4);
    p.sums = arena.Take<float>(sum_bytes() / 4), p.summed_keys = summed_keys();
    p.slots = arena.Take<float>(is_ordered * slots * block_size * sum_width());
    return arena.bytes();
  }

  const Shape& shape;
  const BlockTiling tiling;
  const bool is_latent, is_backward, is_ordered, adds_dquery, has_fine_shares;
  const int64_t block_size;
};

const char* MainKernel(const Cut& cut) {
  if (cut.is_latent) return cut.is_backward ? "hopper_latent_backward" : "hopper_latent_forward";
  return cut.is_backward ? "hopper_block_backward" : "hopper_block_forward";
}

std::vector<Variant> Variants(const Problem& problem, int) {
  const Cut cut(problem);
  const std::string file = MainKernel(cut) + std::strlen("hopper_");
  Variant variant{
      "xla_ffi/kernels/sm90/lists/" + file + ".cu", "sm_90a", problem.config, {MainKernel(cut)}};
  auto& kernels = variant.kernels;
  if (!cut.is_latent) kernels.push_back("hopper_block_merge");
  if (!cut.is_latent && !cut.is_backward) kernels.push_back("hopper_block_weights");
  if (cut.is_backward)
    kernels.insert(kernels.end(), {"hopper_lists_sum_slots", "hopper_lists_finish_keys"});
  return {variant};
}

Params ParamsOf(const Problem& problem, const Cut& cut) {
  Params p{};
  p.lists = problem.lists, p.score = problem.score;
  p.q_len = problem.q_len, p.kv_len = problem.kv_len, p.group = problem.group;
  p.count = problem.list_entries, p.chunk_tokens = problem.chunk_tokens;
  p.kv_heads = Divisor::Of(problem.kv_heads), p.by_count = Divisor::Of(p.count);
  p.units = Divisor::Of(cut.units()), p.chunks = cut.chunks();
  p.row_keys = problem.is_paged ? 0 : problem.kv_len;
  p.query = problem.query, p.key = problem.key, p.value = problem.value, p.dout = problem.dout;
  p.sinks = problem.sinks, p.scalars = problem.scalars;
  p.out = problem.out, p.dquery = problem.dquery, p.dkey = problem.dkey, p.dvalue = problem.dvalue;
  p.lse = problem.lse, p.max_logits = problem.max_logits, p.remainders = problem.remainders;
  return p;
}

void LaunchPass(const Module& kernels, const char* name, int64_t threads, const Params& p) {
  kernels.Launch(name, CeilDiv<int64_t>(threads, kPassThreads), kPassThreads, 0, &p);
}

void LaunchChunks(const Module& kernels, const Cut& cut, const Params& p) {
  const int64_t lists = int64_t{p.pairs} * p.tokens.value;
  int64_t summers = p.runs;
  if (cut.is_latent) {
    kernels.Launch(MainKernel(cut), std::min(lists * cut.units(), cut.shape.multiprocessors),
                   kLatentThreads, kLatentSharedBytes, &p);
    if (cut.is_ordered) summers = CeilDiv(p.chunk_entries(), kPlacesOfASummer);
  } else {
    kernels.Launch(MainKernel(cut), p.pairs * p.launch_chunks * p.runs,
                   cut.is_backward ? kBlockBackwardThreads : kBlockForwardThreads,
                   cut.tiling.shared_bytes(cut.is_backward), &p);
    if (cut.has_shares())
      LaunchPass(kernels, "hopper_block_merge", lists * p.group * cut.share_words(), p);
    if (p.lists.weights) LaunchPass(kernels, "hopper_block_weights", lists * p.count, p);
  }
  if (cut.is_ordered)
    LaunchPass(kernels, "hopper_lists_sum_slots", p.pairs * summers * kPassThreads, p);
}

void Launch(const Problem& problem, Stream stream, const Workspace& workspace) {
  RequireCountable(std::max(problem.rows * problem.q_len * problem.heads(),
                            problem.rows * problem.kv_len * problem.kv_heads));
  const Cut cut(problem);
  const Module kernels(Variants(problem, kHopper)[0], stream);
  Params p = ParamsOf(problem, cut);
  const size_t bytes = ListBytes(problem);
  cut.LayOut(bytes ? workspace.Take(bytes) : nullptr, p);
  if (cut.is_backward) ZeroBytes(p.sums, cut.sum_bytes(), stream);
  if (cut.adds_dquery) ZeroBytes(p.query_sums, cut.query_sum_bytes(), stream);
  const int64_t most_pairs = cut.PairsOfALaunch();
  for (p.first_pair = 0; p.first_pair < cut.pairs(); p.first_pair += most_pairs) {
    p.pairs = std::min(most_pairs, cut.pairs() - p.first_pair);
    for (p.first_chunk = 0; p.first_chunk < p.chunks; p.first_chunk += p.launch_chunks) {
      p.launch_chunks = std::min<int64_t>(cut.ChunksOfALaunch(), p.chunks - p.first_chunk);
      p.first_token = p.first_chunk * p.chunk_tokens;
      p.tokens = Divisor::Of(std::min(p.launch_chunks * p.chunk_tokens, p.q_len - p.first_token));
      LaunchChunks(kernels, cut, p);
    }
  }
  p.pairs = cut.pairs();
  if (cut.adds_dquery) LaunchPass(kernels, "hopper_block_merge", cut.query_sum_bytes() / 64, p);
  if (cut.is_backward)
    LaunchPass(kernels, "hopper_lists_finish_keys", cut.pairs() * p.kv_len * cut.sum_width() / 16,
               p);
  NoteLaunch(MainKernel(cut), problem);
}

}  // namespace
}  // namespace hopper::lists

size_t ListBytes(const Shape& shape) {
  hopper::lists::Params p;
  return hopper::lists::Cut(shape).LayOut(nullptr, p);
}

int ListSharedBytes(const Shape& shape) {
  const hopper::lists::Cut cut(shape);
  return cut.tiling.shared_bytes(cut.is_backward);
}

const Family kHopperLists{true, hopper::lists::Variants, hopper::lists::Launch};

}  // namespace jax_fattn
