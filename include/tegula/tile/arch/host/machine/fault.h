// Reports of what a kernel did wrong.
#pragma once

#include <initializer_list>
#include <string>

#include "tegula/tile/arch/host/machine/state.h"

namespace tegula::tile::host {

/// A piece of a message. It is plain data, so that a check adds little code to the kernel that holds it.
struct Phrase {
  const char* text = nullptr;
  int64_t number = 0;

  Phrase(const char* words) : text(words) {}                 // NOLINT(misc-explicit-constructor)
  Phrase(const std::string& words) : text(words.c_str()) {}  // NOLINT(misc-explicit-constructor)
  template <std::integral T>
  Phrase(T value) : number(static_cast<int64_t>(value)) {}  // NOLINT(misc-explicit-constructor)
};

[[gnu::cold, gnu::noinline]] inline std::string join(std::initializer_list<Phrase> phrases) {
  std::string text;
  for (const Phrase& phrase : phrases) text += phrase.text != nullptr ? phrase.text : std::to_string(phrase.number);
  return text;
}

/// Ends the launch, in the name of the running thread.
[[noreturn, gnu::cold, gnu::noinline]] inline void fault(std::initializer_list<Phrase> phrases) {
  throw KernelFault(join({"block ", self->block->index, ", thread ", self->index, ": ", join(phrases)}));
}

}  // namespace tegula::tile::host
