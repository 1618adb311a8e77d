// Checked access to shared memory. Two accesses to a byte race if one is a write and the vector clocks show that
// nothing orders them, whichever order the emulator happened to run them in.
#pragma once

#include <cstring>

#include "tegula/tile/arch/host/machine/fault.h"

namespace tegula::tile::host {

/// Who touches memory: what it knows, the thread that it follows in program order, and the mark that it leaves.
struct Agent {
  const Clock& known;
  Access thread;
  Access mark;
  bool asynchronous = false;  ///< TMA and wgmma, which see a thread's writes only after a fence.

  [[nodiscard]] bool comes_after(Access earlier) const {
    return earlier.time <= known[earlier.actor] || (earlier.actor == thread.actor && earlier.lane == thread.lane);
  }
};

inline Agent agent_of(const Thread& thread) {
  const Access now{thread.warp->time, thread.warp->actor, static_cast<uint8_t>(thread.lane)};
  return {thread.warp->known, now, now};
}

/// Work that the running thread starts, and that is over once a clock has `time` for `actor`.
inline Agent background_agent(Actor actor, uint32_t time) {
  return {self->warp->known, agent_of(*self).thread, {time, actor}, true};
}

[[gnu::cold]] inline std::string describe(const Cluster& cluster, Access access, const char* verb) {
  const auto [kind, block, number] = cluster.actors[access.actor];
  switch (kind) {
    case ActorInfo::copy:
      return "a copy_async to it has not been waited for";
    case ActorInfo::barrier_word:
      return "it holds an mbarrier";
    case ActorInfo::warp:
      return join({"warp ", number, " of block ", block, verb, " it, with no barrier between"});
    case ActorInfo::loads:
      return join({"a load writes it in phase ", access.time - 1, " of the mbarrier at byte ", number,
                   ", which has not been waited for"});
    case ActorInfo::products:
      return join({"a product of warpgroup ", number, " reads it, and has not been waited for"});
    default:
      return join({"a TMA store of thread ", number, " reads it, and has not been waited for"});
  }
}

[[noreturn, gnu::cold, gnu::noinline]] inline void report_race(const Block& block, const char* what, uint32_t offset,
                                                               Access earlier, const char* verb) {
  fault({"race: ", what, " touches byte ", offset, " of block ", block.index, "'s shared memory, but ",
         describe(*block.cluster, earlier, verb)});
}

/// The offset of a range that is in bounds and aligned.
inline uint32_t shared_offset(const Block& block, Shared address, int bytes, int alignment, const char* what) {
  const uint32_t offset = address.address - shared_start;
  if (size_t{offset} + bytes > block.shared.size()) {
    fault({"out of bounds: ", what, " touches ", bytes, " bytes at byte ", static_cast<int32_t>(offset),
           " of shared memory, which has ", block.shared.size()});
  }
  if ((offset & (alignment - 1)) != 0) {
    fault({"misaligned: ", what, " needs a multiple of ", alignment, " bytes, found shared byte ", offset});
  }
  return offset;
}

inline uint8_t byte_mask(uint32_t offset, int bytes) { return bytes >= 4 ? 0xf : ((1 << bytes) - 1) << offset % 4; }

[[gnu::noinline]] inline void note_read(Block& block, uint32_t offset, int bytes, const Agent& agent,
                                        const char* what) {
  Access mark = agent.mark;
  mark.bytes = byte_mask(offset, bytes);
  const int slot = mark.actor % std::size(WordHistory{}.reads);
  uint64_t cleared = 0;  // Neighbouring words mostly have the same writer.
  for (uint32_t at = offset; at < offset + bytes; at += 4) {
    WordHistory& word = block.history[at / 4];
    word.reads[slot] = mark;
    const Access write = word.write;
    if (std::bit_cast<uint64_t>(write) == cleared || (write.bytes & mark.bytes) == 0) continue;
    if (!agent.comes_after(write)) report_race(block, what, at, write, " wrote");
    const Cluster& cluster = *block.cluster;
    if (agent.asynchronous && cluster.actors[write.actor].kind == ActorInfo::warp &&
        write.time > cluster.fenced[write.actor]) {
      fault({"missing fence: ", what, " reads shared byte ", at, ", which warp ", cluster.actors[write.actor].number,
             " wrote with no fence_shared_for_async since"});
    }
    cleared = std::bit_cast<uint64_t>(write);
  }
}

/// A write that changes nothing is harmless in any order: `unchanged` lets threads store one value to one place.
[[gnu::noinline]] inline void note_write(Block& block, uint32_t offset, int bytes, const Agent& agent, const char* what,
                                         bool unchanged = false) {
  Access mark = agent.mark;
  mark.bytes = byte_mask(offset, bytes);
  for (uint32_t at = offset; at < offset + bytes; at += 4) {
    WordHistory& word = block.history[at / 4];
    const auto races = [&](Access other) { return (other.bytes & mark.bytes) != 0 && !agent.comes_after(other); };
    if (races(word.write)) {
      if (!unchanged || block.cluster->actors[word.write.actor].kind != ActorInfo::warp) {
        report_race(block, what, at, word.write, " wrote");
      }
      word.write = {};
      continue;
    }
    for (Access& read : word.reads) {
      if (!races(read)) {
        read.bytes &= ~mark.bytes;  // Whoever comes after this write comes after the read too.
      } else if (!unchanged) {
        report_race(block, what, at, read, " read");
      }
    }
    word.write = mark;
  }
}

inline void read_shared(Block& block, Shared address, void* value, int bytes, const Agent& agent, const char* what) {
  const uint32_t offset = shared_offset(block, address, bytes, bytes, what);
  note_read(block, offset, bytes, agent, what);
  std::memcpy(value, &block.shared[offset], bytes);
}

inline void write_shared(Block& block, Shared address, const void* value, int bytes, const char* what) {
  const uint32_t offset = shared_offset(block, address, bytes, bytes, what);
  note_write(block, offset, bytes, agent_of(*self), what, std::memcmp(&block.shared[offset], value, bytes) == 0);
  std::memcpy(&block.shared[offset], value, bytes);
}

/// Claims the target of an asynchronous write, which holds poison until that lands.
inline std::byte* claim_shared(Block& block, Shared address, int bytes, int alignment, const Agent& agent,
                               const char* what) {
  const uint32_t offset = shared_offset(block, address, bytes, alignment, what);
  note_write(block, offset, bytes, agent, what);
  return static_cast<std::byte*>(std::memset(&block.shared[offset], poison, bytes));
}

/// Lands a thread's oldest copies, for as long as `due` holds. Readers must then come after `mark`.
template <class Due>
void land_copies(Thread& thread, Access mark, Due due) {
  mark.bytes = 0xf;
  auto copy = thread.copies.begin();
  for (; copy != thread.copies.end() && due(*copy); ++copy) {
    const uint32_t offset = copy->target.address - shared_start;
    std::memcpy(&thread.block->shared[offset], copy->data.data(), copy->bytes);
    for (int word = 0; word < copy->bytes / 4; ++word) thread.block->history[offset / 4 + word].write = mark;
  }
  thread.copies.erase(thread.copies.begin(), copy);
}

/// TMA and wgmma swizzle by address: bits 7 and up flip the number of a 16-byte piece.
constexpr uint32_t swizzled(uint32_t address, int swizzle_bytes) {
  return address ^ (address >> 3 & (swizzle_bytes - 16));
}

/// A block of the running thread's cluster.
inline Block& block_of_rank(int rank, const char* what) {
  std::vector<Block>& blocks = self->block->cluster->blocks;
  if (rank < 0 || rank >= std::ssize(blocks)) {
    fault({"out of bounds: ", what, " names rank ", rank, " in a cluster of ", blocks.size()});
  }
  if (blocks[rank].live_warps == 0) fault({"race: ", what, " reaches block ", blocks[rank].index, ", which has ended"});
  return blocks[rank];
}

}  // namespace tegula::tile::host
