#include "xla_ffi/handlers.h"

#include "xla_ffi/executor.h"

namespace jax_fattn {
namespace {

namespace ffi = xla::ffi;

Workspace FromAllocator(ffi::ScratchAllocator& scratch) {
  return {nullptr, 0, [&](size_t bytes) { return scratch.Allocate(bytes).value_or(nullptr); }};
}

template <Target target>
ffi::Error Handle(Stream stream, ffi::ScratchAllocator scratch, ffi::RemainingArgs args,
                  ffi::RemainingRets results, ffi::Dictionary attributes) {
  return Execute(target, args, results, attributes, stream, FromAllocator(scratch));
}

template <Target target>
ffi::Error HandleRecordable(Stream stream, ffi::ScratchAllocator scratch,
                            ffi::ResultBuffer<ffi::U8> given, ffi::RemainingArgs args,
                            ffi::RemainingRets results, ffi::Dictionary attributes) {
  Workspace workspace = FromAllocator(scratch);
  workspace.data = given->untyped_data(), workspace.bytes = given->size_bytes();
  return Execute(target, args, results, attributes, stream, workspace);
}

auto Contexts() {
  return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<Stream>>().Ctx<ffi::ScratchAllocator>();
}

}  // namespace

#define DEFINE_TARGETS(name, target)                                                  \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_fattn_##name##_v1, Handle<target>,                \
                                Contexts().RemainingArgs().RemainingRets().Attrs());  \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(                                                      \
      jax_fattn_recordable_##name##_v1, HandleRecordable<target>,                     \
      Contexts().Ret<ffi::Buffer<ffi::U8>>().RemainingArgs().RemainingRets().Attrs(), \
      {ffi::Traits::kCmdBufferCompatible})

DEFINE_TARGETS(forward, Target::kForward);
DEFINE_TARGETS(backward, Target::kBackward);
DEFINE_TARGETS(paged, Target::kPaged);

}  // namespace jax_fattn
