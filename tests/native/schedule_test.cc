// The Hopper backward's queue: it covers every visible pair once, fits its workspace, and is even.
#include "tests/native/host_warp.h"
// Device code needs the header above.
#include <map>
#include <queue>
#include <random>
#include <tuple>
#include <vector>

#include "xla_ffi/kernels/sm90/backward/schedule.cuh"
#include "xla_ffi/launch/backward_workspace.h"

namespace jax_fattn::hopper::backward {
namespace {

struct Limits {
  int64_t left = kOpen, right = kOpen;
  bool bottom_right = false;
};

WorkspaceShape OnAnH100(Shape shape) {
  shape.multiprocessors = 132;
  return WorkspaceShape(shape);
}

template <int kKeyTile = 128, bool kIsOrdered = false>
class Schedule {
 public:
  // `extents` holds the lengths of all queries and then of all keys, or else spans.
  Schedule(const WorkspaceShape& shape, Limits band, std::vector<int32_t> extents,
           int workers = 132)
      : extents_(std::move(extents)),
        // The slack shows a write past the end as a wrong count, rather than as a crash.
        items_(2 * (shape.MostTiles() + shape.MostSlots()), WorkItem{-1}),
        slots_(items_.size()) {
    p_.rows = shape.rows, p_.kv_heads = shape.kv_heads, p_.group = shape.group;
    Sequences& all = p_.sequences;
    all.tokens[kQuerySide] = p_.q_len = shape.q_len;
    all.tokens[kKeySide] = p_.kv_len = shape.kv_len;
    all.left = band.left, all.right = band.right, all.bottom_right = band.bottom_right;
    if (shape.spans) all.spans = {extents_.data(), 4 * shape.spans}, all.per_row = shape.spans;
    for (int side = 0; shape.has_lengths && side < 2; ++side) {
      all.lengths[side] = {extents_.data() + side * shape.rows, 1};
    }
    p_.workers = workers, p_.most_slots = shape.MostSlots();
    p_.queue = &queue_, p_.items = items_.data(), p_.slots = slots_.data();
    for (int i = 0; i < shape.sequences(); ++i)
      HostWarp::Run([&] { ScheduleSequence<kKeyTile, kIsOrdered>(p_, i); });
    EXPECT(queue_.next == 0 && queue_.slots <= p_.most_slots);
    EXPECT(queue_.count <= shape.MostTiles() + shape.MostSlots());
    for (int i = 0; i < int(items_.size()); ++i) EXPECT((items_[i].row >= 0) == (i < queue_.count));
    items_.resize(queue_.count);
  }

  int slots() const { return queue_.slots; }

  void CheckSlots() const {
    std::vector<int> writers(queue_.slots);
    std::map<std::tuple<int, int, int>, int> first_slots;
    for (const WorkItem& item : items_) {
      const std::tuple tile{item.row, item.kv_head, item.first_key};
      if (item.slot < 0) {
        EXPECT(first_slots.emplace(tile, -1).second);
        continue;
      }
      EXPECT(item.slot < queue_.slots && ++writers[item.slot] == 1);
      const Slot& own = slots_[item.slot];
      EXPECT(std::tuple(own.row, own.kv_head, own.first_key) == tile && own.keys == item.keys);
      const int first = item.slot - own.split;
      EXPECT(first_slots.emplace(tile, first).first->second == first);
      for (int split = 0; split < own.splits; ++split) {
        EXPECT(slots_[first + split].split == split && slots_[first + split].splits == own.splits);
      }
    }
    EXPECT(std::count(writers.begin(), writers.end(), 1) == queue_.slots);
  }

  // Compares, for each key and head, the ranges of queries that the items give it with the band.
  void CheckCoverage() const {
    using Ranges = std::vector<std::pair<int64_t, int64_t>>;
    std::vector<Ranges> seen(p_.rows * p_.kv_heads * p_.kv_len);
    const auto of = [&](int row, int head, int key) -> Ranges& {
      return seen[(row * p_.kv_heads + head) * p_.kv_len + key];
    };
    for (const WorkItem& item : items_) {
      EXPECT(item.queries >= 0 && item.start_tile >= 0);
      EXPECT(item.start_tile < max(1, CeilDiv(item.queries, kQueryTile)));
      for (int key = 0; key < item.keys; ++key) {
        const int begin = max(0, item.edges.QueriesOf(key).begin),
                  end = min(item.queries, item.edges.QueriesOf(key).end);
        if (begin >= end) continue;
        of(item.row, item.kv_head, item.first_key + key)
            .emplace_back(item.first_query + begin, item.first_query + end);
      }
    }
    const Sequences& all = p_.sequences;
    for (int i = 0; i < p_.rows * all.per_row; ++i) {
      const Extent queries = ExtentOf(p_, i, kQuerySide), keys = ExtentOf(p_, i, kKeySide);
      for (int key = 0; key < keys.length; ++key) {
        const int64_t diagonal = key + (all.bottom_right ? queries.length - keys.length : 0);
        const int64_t begin = Clamp(diagonal - all.right, 0, queries.length);
        const int64_t end = Clamp(diagonal + all.left + 1, begin, queries.length);
        for (int head = 0; head < p_.kv_heads; ++head) {
          Ranges& ranges = of(i / all.per_row, head, keys.start + key);
          std::sort(ranges.begin(), ranges.end());
          int64_t reached = queries.start + begin;
          for (auto [from, to] : ranges) {
            EXPECT(from == reached);
            reached = to;
          }
          EXPECT(reached == queries.start + end);
          ranges.clear();
        }
      }
    }
    for (const Ranges& ranges : seen) EXPECT(ranges.empty());
  }

  // Goes through the queue in order, as one worker would. Each step's ticket must have come just
  // then: so it waits only for earlier items, and for all that add to its queries.
  void CheckTickets() const {
    std::map<std::tuple<int, int, int>, int> additions;
    std::vector<int> tile_of_query(p_.rows * p_.q_len, -1);
    for (const WorkItem& item : items_) {
      const int tile = NumberOfTile<kKeyTile>(p_, item.row, item.first_key);
      for (int offset = 0; offset < item.queries; offset += kQueryTile) {
        const int first = item.first_query + offset;
        EXPECT(TicketInBand<kKeyTile>(tile, item.edges.lowest + offset) ==
               additions[std::tuple(item.row, item.kv_head, first)]++);
        for (int i = 0; i < min(item.queries - offset, kQueryTile); ++i) {
          int& known = tile_of_query[item.row * p_.q_len + first + i];
          EXPECT(known < 0 || known == first);
          known = first;
        }
      }
    }
  }

  // The steps of the busiest worker, over those of the mean one.
  double Imbalance() const {
    std::priority_queue<int64_t, std::vector<int64_t>, std::greater<>> ends;
    for (int i = 0; i < p_.workers; ++i) ends.push(0);
    int64_t total = 0, last = 0;
    for (const WorkItem& item : items_) {
      const int64_t steps = CeilDiv(item.queries, kQueryTile) * p_.group, end = ends.top() + steps;
      ends.pop(), ends.push(end);
      total += steps, last = max(last, end);
    }
    return double(last) * p_.workers / total;
  }

 private:
  std::vector<int32_t> extents_;
  std::vector<WorkItem> items_;
  std::vector<Slot> slots_;
  WorkQueue queue_{};
  Params p_{};
};

template <int kKeyTile, bool kIsOrdered>
void RandomProblemsAreCoveredOnce(int trials) {
  std::mt19937 random(0);
  const auto below = [&](int end) -> int { return random() % end; };
  const auto spread = [&](int most) { return 1 + below(1 + (most - 1) / (1 << below(5))); };
  int split = 0;
  for (int trial = 0; trial < trials; ++trial) {
    const int layout = below(3), kv_len = spread(5000), q_len = below(2) ? kv_len : spread(5000);
    const int size = kKeyTile == 64 ? 256 : 64;
    const auto shape = OnAnH100({spread(6), spread(8), spread(16), q_len, kv_len, size, size,
                                 layout == 2 ? spread(200) : 0, layout == 1});
    const Limits band{below(2) ? kOpen : spread(3000) - 60,
                      below(2) ? kOpen : below(2) * (spread(500) - 60), below(2) == 1};
    std::vector<int32_t> extents;
    for (int i = 0; shape.has_lengths && i < 2 * shape.rows; ++i) {
      extents.push_back(below(2) ? 9999 : spread(5000) - 50);
    }
    for (int row = 0; row < shape.rows; ++row) {
      for (int i = 0, query = 0, key = 0; i < shape.spans; ++i) {
        const int queries = below(6) ? spread(q_len) : 0,
                  keys = below(2) ? queries : spread(kv_len);
        extents.insert(extents.end(), {query, queries, key, keys});
        query += queries + below(2) * 9, key += keys + below(2) * 9;
      }
    }
    const Schedule<kKeyTile, kIsOrdered> schedule(shape, band, extents,
                                                  below(4) ? 132 : spread(144));
    schedule.CheckSlots(), schedule.CheckCoverage();
    if (kIsOrdered) schedule.CheckTickets();
    split += schedule.slots() > 0;
  }
  EXPECT(split > trials / 5);
}

void FewOrSkewedTilesKeepAllWorkersBusy() {
  const Limits causal{kOpen, 0};
  for (const Limits& band : {Limits{}, causal}) {
    EXPECT(Schedule<>(OnAnH100({1, 1, 8, 8192, 8192, 128, 128}), band, {}).Imbalance() < 1.25);
    EXPECT(Schedule<>(OnAnH100({3, 4, 2, 3000, 3000, 128, 128}), band, {}).Imbalance() < 1.15);
    const std::vector<int32_t> lengths = {90, 6000, 300, 7, 90, 6000, 300, 7};
    EXPECT(
        Schedule<>(OnAnH100({4, 1, 8, 6000, 6000, 128, 128, 0, true}), band, lengths).Imbalance() <
        1.25);
    EXPECT(Schedule<>(OnAnH100({1, 2, 2, 8192, 8192, 128, 128}), band, {}).Imbalance() < 1.25);
  }
  for (const int group : {1, 4}) {
    const WorkspaceShape two_rows = OnAnH100({2, 4, group, 4352, 4352, 128, 128, 0, true});
    EXPECT(Schedule<>(two_rows, {}, {4352, 100, 4352, 100}).Imbalance() < 1.1);
  }
  for (const int heads : {1, 10, 24}) {
    EXPECT(Schedule<>(OnAnH100({1, heads, 1, 1 << 17, 128 * (heads > 1 ? 4 : 1), 128, 128}), {}, {})
               .Imbalance() < 1.1);
  }
  EXPECT(Schedule<>(OnAnH100({2, 8, 4, 8192, 8192, 128, 128}), causal, {}).slots() == 0);
}

}  // namespace
}  // namespace jax_fattn::hopper::backward

int main() {
  jax_fattn::hopper::backward::RandomProblemsAreCoveredOnce<128, false>(1500);
  jax_fattn::hopper::backward::RandomProblemsAreCoveredOnce<128, true>(1000);
  jax_fattn::hopper::backward::RandomProblemsAreCoveredOnce<64, false>(300);
  jax_fattn::hopper::backward::RandomProblemsAreCoveredOnce<64, true>(300);
  jax_fattn::hopper::backward::FewOrSkewedTilesKeepAllWorkersBusy();
}
