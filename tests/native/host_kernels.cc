// Stands in for all of our own kernels. The real launch has run, and its kernels have done nothing.
#include <mutex>

#include "tests/native/host_query.h"
#include "tests/native/host_tangents.h"
#include "xla_ffi/kernels/sm90/backward/sizes.h"
#include "xla_ffi/launch/families.h"

namespace jax_fattn {
namespace {

// Other passes get the queries' scalars from such a one.
bool IsFirstPass(const Problem& p) { return p.dquery || p.config["LEAVES_DQUERY"]; }

void Put(const Problem& p, char* data, int64_t vector, const Floats& x) {
  const bool is_share = p.dout && p.config["IS_SPLIT"] && !(p.dquery_sum && data == p.dquery);
  const Type type = is_share ? Type::kF32 : p.type;
  for (size_t d = 0; d < x.size(); ++d) Store(data, vector * x.size() + d, type, x[d]);
}

// A latent's have a line for each 16 heads. The group's first head zeroes them all.
float* KeyWeightsOf(const Problem& p, int64_t head, int64_t token) {
  const int64_t lines = p.lists.ends ? 4 * CeilDiv<int64_t>(p.group, 64) : 1;
  float* first = p.lists.weights + (head / p.group * p.q_len + token) * lines * p.list_entries;
  if (head % p.group == 0) std::fill_n(first, lines * p.list_entries, 0);
  return first + head % p.group / 16 % lines * p.list_entries;
}

// Each chunk's entries must all be there, in the order of their indices and then their own.
void CheckSortedLists(const Problem& p) {
  const int64_t size = p.chunk_tokens * p.list_entries, chunks = CeilDiv(p.q_len, p.chunk_tokens);
  const int64_t of_pair = p.q_len * p.list_entries;
  std::pair<uint32_t, int32_t> last;
  for (int64_t i = 0; i < p.rows * p.kv_heads * chunks * size; ++i) {
    const std::pair<uint32_t, int32_t> own(p.lists.sorted_indices[i], p.lists.sorted_entries[i]);
    const int64_t entry = i / size % chunks * size + own.second;
    const int32_t index =
        entry < of_pair ? p.lists.indices[i / size / chunks * of_pair + entry] : -1;
    if (uint32_t(index) != own.first || own.second >= size || (i % size && own <= last))
      throw std::runtime_error("the lists are sorted wrongly");
    last = own;
  }
}

// No weight is rounded, so the output's factor is one.
void Attend(const Problem& p, int64_t head, int64_t token) {
  const Query query(p, kQuerySide, head, token);
  float max_logit = -INFINITY, total = 0;
  for (const auto& pair : query.pairs) max_logit = std::max(max_logit, pair.logit);
  const float peak = query.is_shown ? max_logit : -INFINITY;
  Floats out(p.value_size);
  float* const key_weights = p.lists.weights ? KeyWeightsOf(p, head, token) : nullptr;
  if (peak != -INFINITY) {
    for (const auto& pair : query.pairs) total += std::exp(pair.logit - peak);
    const float all = total + (p.sinks ? std::exp(p.sinks[head] - peak) : 0);
    for (const auto& pair : query.pairs) {
      const float prob = std::exp(pair.logit - peak) / all;
      AddScaled(out, prob * pair.kept * query.value_factor(), query.Value(pair));
      if (key_weights) key_weights[pair.entry] += prob;
    }
  }
  Put(p, p.out, query.vector, out);
  PutRemainders(p, p.out, p.remainders.out, query.vector, out);
  const float lse = peak + std::log(total);
  if (p.lse) p.lse[query.scalar] = lse;
  if (p.max_logits) p.max_logits[query.scalar] = max_logit;
  if (!p.remainders.factor) return;
  p.remainders.factor[query.scalar] = total / total;  // It is NaN where it means nothing.
  p.remainders.lse[query.scalar] = (peak - lse) + std::log(total);
}

QueryScalars ScalarsOf(const Problem& p, const Query& query) {
  const int64_t scalar = query.scalar;
  const float lse =
      query.pairs.empty() ? -INFINITY : p.lse[p.has_lse_by_token ? query.vector : scalar];
  if (lse == -INFINITY) return {INFINITY, 0, 0, 0};
  const float *factor = p.remainders.factor, *remainder = p.remainders.lse;
  if (!p.out) {  // A short backward sums delta from its terms.
    float delta = p.dlse ? -p.dlse[scalar] : 0;
    for (const auto& pair : query.pairs) {
      const float prob = std::exp(pair.logit - lse - remainder[scalar]);
      if (prob != 0) delta += prob * pair.kept * Dot(query.DOut(), query.Value(pair));
    }
    return {lse, delta, -remainder[scalar] * float(M_LOG2E), 0};
  }
  const Floats out = WideOutput(p, query.vector);
  return {lse,
          (factor ? factor[scalar] : 1) * Dot(query.DOut(), out) - (p.dlse ? p.dlse[scalar] : 0),
          remainder ? -remainder[scalar] * float(M_LOG2E) : 0, 0};
}

// A wrong one would hang the Hopper backward, or let its bits vary.
void CheckTicket(const Problem& p, int64_t head, int query, int key) {
  const auto line = [&](const auto& all, int i) { return all.Line(all.IndexOf(head), i); };
  const int tile = hopper::backward::Sizes{{int(p.head_size), int(p.value_size)}}.key_tile();
  const int cell = query >> p.mask.cell_shift;
  const auto has_cell = [&](int first_key) {
    return line(p.mask.cells, first_key / kStripTokens)[cell / 32].some >> cell % 32 & 1;
  };
  int earlier = 0;
  for (int first = 0; first + tile <= key; first += tile)
    earlier += has_cell(first) || has_cell(first + tile - 1);
  if (line(p.tickets, key / tile)[cell] != earlier) throw std::runtime_error("a wrong ticket");
}

// Makes whichever gradients the problem has room for. Each split takes some of the queries, or all
// the keys.
class Backward {
 public:
  Backward(const Problem& p, Side held)
      : p_(p),
        held_(held),
        splits_(p.config["IS_SPLIT"] ? p.splits : 1),
        dkeys_(p.dkey ? splits_ * p.rows * p.kv_len * p.kv_heads : 0, Floats(p.head_size)),
        dvalues_(dkeys_.size(), Floats(p.value_size)) {}

  void Run() {
    if (p_.dbias.data) {
      if (p_.dbias.lines != LinesOfASplit() * p_.splits)
        throw std::runtime_error("dbias has the wrong lines");
      for (int matrix = 0; matrix < p_.sharing.matrices && held_ == kQuerySide; ++matrix)
        SumBias(matrix);
      if (!IsFirstPass(p_)) return;
    }
    for (int64_t i = 0; i < p_.rows * p_.heads() * p_.q_len; ++i)
      AddQuery(i / p_.q_len, i % p_.q_len);
    for (size_t i = 0; i < dkeys_.size(); ++i) {
      if (p_.dvalue) Put(p_, p_.dvalue, i, dvalues_[i]);
      for (int64_t d = 0; !p_.dvalue && d < p_.value_size; ++d) dkeys_[i][d] += dvalues_[i][d];
      Put(p_, p_.dkey, i, dkeys_[i]);
    }
  }

 private:
  int64_t LinesOfASplit() const {
    return p_.score.bias.lines > 1 || IsFirstPass(p_) ? p_.q_len : p_.config["WARPS"];
  }

  // Calls `visit(pair, P, dS)`, where dS stops before the cap's derivative.
  template <typename Visit>
  void ForEachKey(const Query& query, const QueryScalars& own, const Visit& visit) const {
    const Floats dout = query.DOut();
    for (const auto& pair : query.pairs) {
      const float prob = std::exp(pair.logit - own.lse) * std::exp2(own.log2_remainder);
      if (prob == 0) continue;
      const float ds = prob * (Dot(dout, query.Value(pair)) * pair.kept - own.delta);
      query.AddToTerms(pair, ds), visit(pair, prob, ds * pair.mod_derivative);
    }
  }

  QueryScalars ScalarsFor(const Query& query) const {
    if (p_.lists.indices) {
      const QueryScalars& own = p_.scalars[query.vector];
      return {own.lse, own.delta, own.log2_remainder + std::log2(own.dslope), 0};
    }
    return IsFirstPass(p_) ? ScalarsOf(p_, query) : p_.scalars[query.scalar];
  }

  void AddQuery(int64_t head, int64_t token) {
    const Query query(p_, held_, head, token);
    QueryScalars own = ScalarsFor(query);
    const int64_t row = head / p_.heads(), keys = p_.kv_len * p_.kv_heads;
    const int64_t to_split = (row * (splits_ - 1) + token % splits_) * keys;
    const Floats dout = query.DOut();
    Floats dquery(p_.head_size), dbias(p_.kv_len);
    ForEachKey(query, own, [&](const Query::Pair& pair, float prob, float ds) {
      if (p_.tickets.data && pair.key % 7 == 0) CheckTicket(p_, head, token, pair.key);
      own.dslope -= ds * pair.distance, dbias[pair.key] = ds;
      ds *= pair.derivative * query.scale();
      if (p_.dquery) AddScaled(dquery, ds, query.Key(pair));
      if (!p_.dkey) return;
      AddScaled(dkeys_[to_split + pair.vector], ds, query.query());
      AddScaled(dvalues_[to_split + pair.vector], prob * pair.kept, dout);
    });
    if (!IsFirstPass(p_)) return;
    const int64_t splits = p_.dquery_sum ? 1 : splits_;
    for (int64_t split = 0; split < splits; ++split, own = {}, dquery.assign(dquery.size(), 0)) {
      const int64_t queries = p_.q_len * p_.heads();
      if (p_.dquery)
        Put(p_, p_.dquery, query.vector + (row * (splits - 1) + split) * queries, dquery);
      if (p_.scalars && !p_.lists.indices)
        p_.scalars[(head * splits + split) * p_.q_len + token] = own;
    }
    for (int64_t j = 0; p_.dbias.data && held_ == kKeySide && j < p_.kv_len; ++j)
      Store(const_cast<char*>(p_.dbias.data) + query.scalar * p_.dbias.width, j, p_.type, dbias[j]);
  }

  void SumBias(int matrix) const {
    const int64_t width = p_.dbias.width / ByteWidth(p_.dbias_type), lines = LinesOfASplit();
    Floats sums(p_.dbias.lines * width);
    for (int64_t i = 0; i < p_.sharing.members * p_.q_len; ++i) {
      const int64_t member = i / p_.q_len, token = i % p_.q_len;
      const Query query(p_, held_, p_.sharing.HeadOf(matrix, member), token);
      float* line = &sums[(member % p_.splits * lines + token % lines) * width];
      ForEachKey(query, ScalarsFor(query),
                 [&](const auto& pair, float, float ds) { line[pair.key] += ds; });
    }
    const char* to = p_.dbias.Line(p_.dbias.IndexOf(p_.sharing.HeadOf(matrix, 0)), 0);
    for (size_t i = 0; i < sums.size(); ++i)
      Store(const_cast<char*>(to), i, p_.dbias_type, sums[i]);
  }

  const Problem& p_;
  const Side held_;
  const int64_t splits_;
  std::vector<Floats> dkeys_, dvalues_;  // [row, split, key, head]
};

// The bits of an empty cell may be anything, so they are set.
void FindCells(const Problem& problem) {
  const mask_cells::Params& p = problem.mask_cells;
  const HostMods& mods = *HostModsOf(problem.config);
  const int lines = CeilDiv<int>(problem.q_len, 16), width = CeilDiv<int>(problem.kv_len, 8) * 8;
  const int64_t matrices = p.cells / (p.counts[0] * p.counts[1]);
  if (p.bits) std::fill_n(p.bits, matrices * lines * width, 0xffff);
  std::vector<uint8_t> has_shown(p.cells), has_hidden(p.cells);
  for (int64_t i = 0; i < matrices * problem.q_len * problem.kv_len; ++i) {
    const int key = i % problem.kv_len, query = i / problem.kv_len % problem.q_len;
    const int matrix = i / problem.kv_len / problem.q_len;
    const int cell =
        (matrix * p.counts[0] + (query >> p.shifts[0])) * p.counts[1] + (key >> p.shifts[1]);
    if (p.known[cell] == mask_cells::kEmpty) continue;
    const HostPair pair{p.has_rows * matrix / p.heads, p.has_heads * matrix % p.heads, query, key};
    const bool is_shown =
        p.known[cell] == mask_cells::kFull || mods.is_shown(problem.mask.mod, pair);
    (is_shown ? has_shown : has_hidden)[cell] = true;
    if (p.bits && !is_shown) p.bits[(matrix * lines + query / 16) * width + key] ^= 1 << query % 16;
  }
  for (int cell = 0; cell < p.cells; ++cell)
    p.found[cell] = has_shown[cell] * (2 - has_hidden[cell]);
}

// It uses the words of cudnn::Describe.
std::string Describe(const Problem& p) {
  using std::to_string;
  const Sequences& s = p.sequences;
  std::string text = std::string(Name(p.type)) + " batch=" + to_string(p.rows) +
                     " heads=" + to_string(p.heads()) + "/" + to_string(p.kv_heads) +
                     " queries=" + to_string(p.q_len) + " keys=" + to_string(p.kv_len) +
                     " head_size=" + to_string(p.head_size);
  const std::pair<bool, std::string> words[] = {
      {s.left != kOpen, "left=" + to_string(s.left)},
      {s.right != kOpen, "right=" + to_string(s.right)},
      {s.window.data, "window"},
      {s.bottom_right, "bottom_right"},
      {p.has_lengths, "lengths"},
      {s.spans.data, "ragged"},
      {p.has_ids, "segment_ids"},
      {p.mask.cells.data || p.mask.bits.data, "mask"},
      {p.score.bias.data, "bias"},
      {p.score.kept_keys.data, "kept_keys"},
      {p.score.slopes, "alibi"},
      {!p.config.Text("SCORE_MOD").empty(), "score_mod"},
      {!p.config.Text("MASK_MOD").empty(), "mask_mod"},
      {p.dropout.seeds, "dropout"},
      {p.score.scales.data, "traced_scale"},
      {p.lists.indices, "key_indices"},
      {p.page_table.data, "pages=" + to_string(p.page_size)}};
  for (const auto& [applies, word] : words) text += applies ? " " + word : "";
  return text;
}

// A config that disagrees with the arrays would make a real kernel read the wrong ones.
void CheckConfig(const Problem& p) {
  const std::pair<const char*, bool> flags[] = {
      {"HAS_MASK", p.mask.cells.data},
      {"HAS_KEPT_KEYS", p.score.kept_keys.data},
      {"HAS_SLOPES", p.score.slopes},
      {"HAS_SCALES", p.score.scales.data},
      {"HAS_DROPOUT", p.dropout.seeds},
      {"BIAS_HAS_LINES", p.score.bias.lines > 1},
      {"FINDS_MAX", p.max_logits},
      {"FINDS_KEY_WEIGHTS", p.lists.weights},
      {"KEEPS_REMAINDERS", p.remainders.factor && !p.dout && !p.tangents.out}};
  if (!p.mask.cells.data && p.config["ASKS_MASK"] != bool(p.mask.bits.data))
    throw std::runtime_error("the config is wrong about ASKS_MASK");
  for (const auto& [name, is_given] : flags) {
    if (p.config[name] != is_given)
      throw std::runtime_error(std::string("the config is wrong about ") + name);
  }
}

std::mutex mutex;
std::string launches;

}  // namespace

void NoteLaunch(const std::string& kernel, const Problem& p) {
  if (p.mask_cells.known) return FindCells(p);
  CheckConfig(p);
  if (p.lists.sorted_indices) CheckSortedLists(p);
  const bool is_of_tangents = p.tangents.out || p.tangents.scalars;
  if (is_of_tangents) MakeTangents(p);
  if (p.dout && !is_of_tangents)
    Backward(p, kernel == "hopper_backward" ? kKeySide : kQuerySide).Run();
  for (int64_t i = 0; !p.dout && !is_of_tangents && i < p.rows * p.heads() * p.q_len; ++i)
    Attend(p, i / p.q_len, i % p.q_len);
  const std::lock_guard<std::mutex> lock(mutex);
  launches += std::string(is_of_tangents   ? "later "
                          : !p.dout        ? "forward "
                          : IsFirstPass(p) ? "backward "
                                           : "later ") +
              Describe(p) + " " + kernel + "\n";
}

extern "C" const char* describe_own_launches() { return launches.c_str(); }
extern "C" void forget_own_launches() { launches.clear(); }

}  // namespace jax_fattn
