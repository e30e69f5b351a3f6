// What tells one compiled kernel from another. Python writes it as source text, a macro for each
// name. The host reads its tiles from that same text, so it cannot disagree with the kernel.
#pragma once

#include <cstdlib>
#include <string>
#include <string_view>

namespace jax_fattn {

struct Config {
  std::string text;

  // A name that is left out is empty, which stands for zero and for false.
  std::string_view Text(std::string_view name) const {
    for (size_t at = 0; (at = text.find(name, at)) != text.npos; ++at) {
      const size_t end = at + name.size();
      if (at > 0 && text[at - 1] == ' ' && text[end] == ' ')
        return std::string_view(text).substr(end + 1, text.find('\n', end) - end - 1);
    }
    return "";
  }

  int operator[](std::string_view name) const { return std::atoi(Text(name).data()); }

  Config Only(std::initializer_list<std::string_view> names) const {
    Config part;
    for (std::string_view name : names) {
      if (!Text(name).empty())
        part.text += "#define " + std::string(name) + " " + std::string(Text(name)) + "\n";
    }
    return part;
  }

  // The name is that of a type.
  int BytesOf(std::string_view name) const {
    const std::string_view type = Text(name);
    return type.empty() ? 0 : type == "Float32" ? 4 : type[0] == 'E' ? 1 : 2;
  }
};

}  // namespace jax_fattn
