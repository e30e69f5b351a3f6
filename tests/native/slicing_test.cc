#include "xla_ffi/cudnn/slicing.h"

#include <algorithm>

#include "tests/native/expect.h"

namespace jax_fattn::cudnn {
namespace {

Call Backward(int64_t rows, int64_t kv_heads, int64_t tokens) {
  Call call;
  call.batch_dims = {rows};
  call.rows = rows, call.kv_heads = kv_heads, call.group = 2;
  call.problem.is_backward = true;
  call.problem.q_len = call.problem.kv_len = tokens;
  call.problem.qk_dim = call.problem.v_dim = 64;
  return call;
}

bool CoversEachHeadOnce(const Call& call, const std::vector<Slice>& slices) {
  std::vector<int> visits(call.rows * call.kv_heads);
  for (const Slice& slice : slices) {
    for (int64_t row = 0; row < slice.rows.count; ++row) {
      for (int64_t head = 0; head < slice.kv_heads.count; ++head) {
        ++visits.at((slice.rows.first + row) * call.kv_heads + slice.kv_heads.first + head);
      }
    }
  }
  return std::all_of(visits.begin(), visits.end(), [](int count) { return count == 1; });
}

void AnOrdinaryCallIsOneLaunch() { EXPECT(SliceCall(Backward(2, 8, 8192)).size() == 1); }

void NoLaunchExceedsTheGrid() {
  for (const Call& call : {Backward(65536, 1, 2), Backward(200001, 3, 2), Backward(1, 70000, 2)}) {
    const auto slices = SliceCall(call);
    EXPECT(CoversEachHeadOnce(call, slices));
    for (const Slice& slice : slices) {
      const Problem problem = ProblemOf(call, slice, 0);
      EXPECT(problem.batch <= 65535 && problem.q_heads <= 65535);
    }
  }
}

void StoredLogitsStayUnderTwoGiB() {
  for (int64_t rows : {1, 3, 64}) {
    for (int64_t heads : {1, 7, 64}) {
      Call call = Backward(rows, heads, 8192);
      call.problem.deterministic = true;
      const auto slices = SliceCall(call);
      EXPECT(CoversEachHeadOnce(call, slices));
      for (const Slice& slice : slices) {
        const Problem p = ProblemOf(call, slice, 0);
        EXPECT(2 * p.batch * p.q_heads * p.q_len * p.kv_len < int64_t{2} << 30);
      }
    }
  }
}

void DropoutIsSlicedAlikeInBothDirections() {
  Call backward = Backward(64, 16, 8192);
  backward.problem.dropout_rate = 0.1;
  Call forward = backward;
  forward.problem.is_backward = false;
  const auto slices = SliceCall(backward), same = SliceCall(forward);
  EXPECT(slices.size() > 1 && slices.size() == same.size());
  EXPECT(slices[0].rows.count == same[0].rows.count);
}

}  // namespace
}  // namespace jax_fattn::cudnn

int main() {
  using namespace jax_fattn::cudnn;
  AnOrdinaryCallIsOneLaunch();
  NoLaunchExceedsTheGrid();
  StoredLogitsStayUnderTwoGiB();
  DropoutIsSlicedAlikeInBothDirections();
}
