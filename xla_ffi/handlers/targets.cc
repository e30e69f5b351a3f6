#include "xla_ffi/handlers/targets.h"

#include "xla_ffi/handlers/dispatch.h"

namespace jax_fattn {
namespace {

using Given = ffi::ResultBuffer<ffi::U8>;

Workspace FromAllocator(ffi::ScratchAllocator& scratch) {
  return {nullptr, 0, [&](size_t bytes) { return scratch.Allocate(bytes).value_or(nullptr); }};
}

template <Target target>
ffi::Error Handle(Stream stream, ffi::ScratchAllocator scratch, ffi::RemainingArgs args,
                  ffi::RemainingRets results, ffi::Dictionary attributes) {
  return Execute(target, {args, results, attributes}, stream, FromAllocator(scratch));
}

template <Target target>
ffi::Error HandleRecordable(Stream stream, ffi::ScratchAllocator scratch, Given given,
                            ffi::RemainingArgs args, ffi::RemainingRets results,
                            ffi::Dictionary attributes) {
  Workspace workspace = FromAllocator(scratch);
  workspace.data = given->untyped_data(), workspace.bytes = given->size_bytes();
  return Execute(target, {args, results, attributes}, stream, workspace);
}

template <Target target>
ffi::Error Load(Stream stream, ffi::RemainingArgs args, ffi::RemainingRets results,
                ffi::Dictionary attributes) {
  return Initialize(target, {args, results, attributes}, stream);
}

template <Target target>
ffi::Error LoadRecordable(Stream stream, Given, ffi::RemainingArgs args, ffi::RemainingRets results,
                          ffi::Dictionary attributes) {
  return Load<target>(stream, args, results, attributes);
}

auto Executing() {
  return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<Stream>>().Ctx<ffi::ScratchAllocator>();
}

auto Initializing() {
  return ffi::Ffi::Bind<ffi::ExecutionStage::kInitialize>().Ctx<ffi::PlatformStream<Stream>>();
}

}  // namespace

#define REST .RemainingArgs().RemainingRets().Attrs()
#define GIVEN .Ret<ffi::Buffer<ffi::U8>>()
#define DEFINE(name, target)                                                                   \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_fattn_##name, Handle<Target::target>, Executing() REST);   \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_fattn_##name##_initialize, Load<Target::target>,           \
                                Initializing() REST);                                          \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_fattn_recordable_##name, HandleRecordable<Target::target>, \
                                Executing() GIVEN REST, {ffi::Traits::kCmdBufferCompatible});  \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_fattn_recordable_##name##_initialize,                      \
                                LoadRecordable<Target::target>, Initializing() GIVEN REST,     \
                                {ffi::Traits::kCmdBufferCompatible});
JAX_FATTN_TARGETS(DEFINE)

}  // namespace jax_fattn
