#include "xla_ffi/handlers.h"

#include "xla_ffi/executor.h"

namespace jax_fattn {
namespace {

namespace ffi = xla::ffi;

template <Target target>
ffi::Error Handle(Stream stream, ffi::ScratchAllocator scratch, ffi::RemainingArgs args,
                  ffi::RemainingRets results, ffi::Dictionary attributes) {
  return Execute(target, args, results, attributes, stream,
                 [&](size_t bytes) { return scratch.Allocate(bytes).value_or(nullptr); });
}

auto Binding() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::PlatformStream<Stream>>()
      .Ctx<ffi::ScratchAllocator>()
      .RemainingArgs()
      .RemainingRets()
      .Attrs();
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_fattn_forward_v1, Handle<Target::kForward>, Binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_fattn_backward_v1, Handle<Target::kBackward>, Binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_fattn_paged_v1, Handle<Target::kPaged>, Binding());

}  // namespace jax_fattn
