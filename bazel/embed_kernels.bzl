"""Compiles CUDA kernels into a C array, which the library loads through the driver."""

_NVCC = Label("@sdk//:nvidia/cu13/bin/nvcc")
_BIN2C = Label("@sdk//:nvidia/cu13/bin/bin2c")

def embed_kernels(name, symbol, source, hdrs, gencodes):
    native.genrule(
        name = name,
        srcs = [source] + hdrs,
        outs = [name + ".inc"],
        cmd = """
            $(location {nvcc}) --fatbin -std=c++17 -O3 {gencodes} \
                -I $$(dirname $(location xla_ffi/problem.h))/.. $(location {source}) -o $@.fatbin
            $(location {bin2c}) --const --static --type longlong --name {symbol} $@.fatbin > $@
        """.format(
            bin2c = _BIN2C,
            gencodes = " ".join(["-gencode=" + gencode for gencode in gencodes]),
            nvcc = _NVCC,
            source = source,
            symbol = symbol,
        ),
        tools = [_NVCC, _BIN2C, Label("@sdk//:toolkit")],
    )
