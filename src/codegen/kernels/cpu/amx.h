// AMX's tile instructions, and an emulation of them in plain C++ for processors that lack them.
#pragma once

#include "cpu/common.h"

namespace fly {

/// What `ldtilecfg` reads.
struct alignas(64) TileConfig {
  u8 palette, start_row, reserved[14];
  u16 row_bytes[16];
  u8 rows[16];
};

constexpr int kTileRegisters = 8, kTileRows = 16, kTileRowBytes = 64;

#ifndef FLY_EMULATES_AMX

FLY_INLINE void tile_configure(const TileConfig& config) {
  asm volatile("ldtilecfg %0" ::"m"(config));
}
FLY_INLINE void tile_release() { asm volatile("tilerelease"); }

template <int Tile>
FLY_INLINE void tile_zero() {
  asm volatile("tilezero %%tmm%c0" ::"i"(Tile));
}
template <int Tile>
FLY_INLINE void tile_load(const void* from, i64 pitch_bytes) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(pitch_bytes), "i"(Tile) : "memory");
}
/// For data that is not read again soon, and should leave the rest of L1 in place.
template <int Tile>
FLY_INLINE void tile_stream(const void* from, i64 pitch_bytes) {
  asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(pitch_bytes), "i"(Tile)
               : "memory");
}
template <int Tile>
FLY_INLINE void tile_store(void* to, i64 pitch_bytes) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(pitch_bytes), "i"(Tile) : "memory");
}

/// C += A B. A row of B holds one word of each column.
template <class Packed, int C, int A, int B>
FLY_INLINE void tile_multiply() {
  if constexpr (kSame<Packed, bf16>) {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(C), "i"(A), "i"(B));
  } else {
    asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(C), "i"(A), "i"(B));
  }
}

#else  // It traps wherever the processor would fault.

struct TileState {
  TileConfig config;
  char tiles[kTileRegisters][kTileRows][kTileRowBytes];
};
static thread_local TileState tile_state;

FLY_INLINE void fault_unless(bool holds) {
  if (!holds) __builtin_trap();
}

inline void tile_configure(const TileConfig& config) {
  fault_unless(config.palette == 1 && config.start_row == 0);
  for (const u8 byte : config.reserved) fault_unless(byte == 0);
  for (int i = 0; i < 16; ++i) {
    fault_unless(config.rows[i] <= (i < kTileRegisters ? kTileRows : 0) &&
                 config.row_bytes[i] <= kTileRowBytes &&
                 (config.rows[i] == 0) == (config.row_bytes[i] == 0));
  }
  tile_state = {config};
}
inline void tile_release() { tile_state = {}; }

inline int rows_of_tile(int tile) {
  fault_unless(tile < kTileRegisters && tile_state.config.rows[tile] > 0);
  return tile_state.config.rows[tile];
}

template <int Tile>
void tile_zero() {
  __builtin_memset(tile_state.tiles[Tile], 0, rows_of_tile(Tile) * kTileRowBytes);
}
template <int Tile>
void tile_load(const void* from, i64 pitch_bytes) {
  for (int row = 0; row < rows_of_tile(Tile); ++row)
    __builtin_memcpy(tile_state.tiles[Tile][row],
                     static_cast<const char*>(from) + row * pitch_bytes,
                     tile_state.config.row_bytes[Tile]);
}
template <int Tile>
void tile_stream(const void* from, i64 pitch_bytes) {
  tile_load<Tile>(from, pitch_bytes);
}
template <int Tile>
void tile_store(void* to, i64 pitch_bytes) {
  for (int row = 0; row < rows_of_tile(Tile); ++row)
    __builtin_memcpy(static_cast<char*>(to) + row * pitch_bytes, tile_state.tiles[Tile][row],
                     tile_state.config.row_bytes[Tile]);
}

template <class Packed, int C, int A, int B>
void tile_multiply() {
  using Acc = Choose<kSame<Packed, bf16>, f32, u32>;
  constexpr int kPerWord = 4 / sizeof(Packed);
  const auto& [config, tiles] = tile_state;
  fault_unless(C != A && C != B && A != B && rows_of_tile(C) == rows_of_tile(A) &&
               config.row_bytes[A] == 4 * rows_of_tile(B) &&
               config.row_bytes[B] == config.row_bytes[C] && config.row_bytes[C] % 4 == 0);
  const auto element = [&](int tile, int row, int i) {
    return Acc(read(reinterpret_cast<const Packed*>(tiles[tile][row]), i));
  };
  for (int m = 0; m < config.rows[C]; ++m) {
    Acc* sums = reinterpret_cast<Acc*>(tile_state.tiles[C][m]);
    for (int k = 0; k < config.rows[B] * kPerWord; ++k) {
      for (int n = 0; n < config.row_bytes[C] / 4; ++n)
        sums[n] += element(A, m, k) * element(B, k / kPerWord, n * kPerWord + k % kPerWord);
    }
  }
}

#endif

/// While it lives, all tile registers have their full size. Releasing them lets the core sleep, and
/// leaves no configuration behind that another library might take for its own.
template <bool IsUsed>
struct TileScope {
  FLY_INLINE TileScope() {
    if constexpr (IsUsed) {
      TileConfig config = {.palette = 1};
      for (int i = 0; i < kTileRegisters; ++i)
        config.rows[i] = kTileRows, config.row_bytes[i] = kTileRowBytes;
      tile_configure(config);
    }
  }
  FLY_INLINE ~TileScope() {
    if constexpr (IsUsed) tile_release();
  }
};

}  // namespace fly
