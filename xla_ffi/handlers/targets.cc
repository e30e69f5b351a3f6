#include "xla_ffi/handlers/targets.h"

#include <memory>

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
ffi::ErrorOr<std::unique_ptr<KernelsCompiled>> Instantiate(ffi::RemainingArgs args,
                                                           ffi::RemainingRets results,
                                                           ffi::Dictionary attributes) {
  CompileAhead(target, {args, results, attributes});
  return std::make_unique<KernelsCompiled>();
}

auto Contexts() {
  return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<Stream>>().Ctx<ffi::ScratchAllocator>();
}

}  // namespace

#define DEFINE(name, target)                                                          \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_fattn_##name, Handle<Target::target>,             \
                                Contexts().RemainingArgs().RemainingRets().Attrs());  \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(                                                      \
      jax_fattn_recordable_##name, HandleRecordable<Target::target>,                  \
      Contexts().Ret<ffi::Buffer<ffi::U8>>().RemainingArgs().RemainingRets().Attrs(), \
      {ffi::Traits::kCmdBufferCompatible});                                           \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(                                                      \
      jax_fattn_recordable_##name##_instantiate, Instantiate<Target::target>,         \
      ffi::Ffi::BindInstantiate().RemainingArgs().RemainingRets().Attrs(),            \
      {ffi::Traits::kCmdBufferCompatible});
JAX_FATTN_TARGETS(DEFINE)

}  // namespace jax_fattn
