// A Stockham FFT of the few rows that a block takes. In each pass a thread does whole butterflies
// in registers. The first pass loads from global memory and the last stores there, both in natural
// order, and the others go through shared memory.
#pragma once

#include "cuda/tile.h"

namespace fly {

struct Complex {
  f32 re, im;

  FLY_INLINE Complex operator+(Complex b) const { return {re + b.re, im + b.im}; }
  FLY_INLINE Complex operator-(Complex b) const { return {re - b.re, im - b.im}; }
  FLY_INLINE Complex operator*(Complex b) const {
    return {multiply_add(re, b.re, -im * b.im), multiply_add(re, b.im, im * b.re)};
  }
  FLY_INLINE Complex times_minus_i() const { return {im, -re}; }
};

/// The powers of exp(-2 pi i / N), by Taylor's series at compile time.
template <int N>
struct Roots {
  Complex at[N] = {};

  constexpr Roots() {
    for (int k = 0; k < N; ++k) {
      const f64 angle = -6.283185307179586 * k / N;
      f64 sums[4] = {}, term = 1;
      for (int i = 0; i < 48; term *= angle / ++i) sums[i % 4] += term;
      at[k] = {f32(sums[0] - sums[2]), f32(sums[1] - sums[3])};
    }
  }
};

constexpr int least_factor(int n, int from = 2) {
  return n % from == 0 ? from : least_factor(n, from + 1);
}

/// The DFT of an odd number of points. Those at k and N - k share their cosines and sines.
template <int N>
FLY_INLINE void odd_dft(Complex (&z)[N]) {
  constexpr Roots<N> kRoots;
  Complex sums[N / 2 + 1] = {z[0]}, differences[N / 2 + 1];
#pragma unroll
  for (int k = 1; k <= N / 2; ++k) {
    sums[k] = z[k] + z[N - k], differences[k] = z[k] - z[N - k];
    z[0] = z[0] + sums[k];
  }
#pragma unroll
  for (int f = 1; f <= N / 2; ++f) {
    Complex even = sums[0], odd = {};
#pragma unroll
    for (int k = 1; k <= N / 2; ++k) {
      const Complex root = kRoots.at[k * f % N];
      even = {multiply_add(sums[k].re, root.re, even.re),
              multiply_add(sums[k].im, root.re, even.im)};
      odd = {multiply_add(differences[k].im, -root.im, odd.re),
             multiply_add(differences[k].re, root.im, odd.im)};
    }
    z[f] = even + odd, z[N - f] = even - odd;
  }
}

/// One butterfly: the DFT of N points in registers, by Cooley-Tukey.
template <int N>
FLY_INLINE void dft(Complex (&z)[N]) {
  constexpr int kOuter = least_factor(N), kInner = N / kOuter;
  if constexpr (N == 2) {
    const Complex first = z[0];
    z[0] = first + z[1], z[1] = first - z[1];
  } else if constexpr (kInner == 1) {
    odd_dft(z);
  } else {
    constexpr Roots<N> kRoots;
    Complex inner[kOuter][kInner];
#pragma unroll
    for (int i = 0; i < N; ++i) inner[i % kOuter][i / kOuter] = z[i];
#pragma unroll
    for (int i = 0; i < kOuter; ++i) dft(inner[i]);
#pragma unroll
    for (int f = 0; f < kInner; ++f) {
      Complex outer[kOuter];
#pragma unroll
      for (int i = 0; i < kOuter; ++i) {
        outer[i] = i * f == 0       ? inner[i][f]
                   : 4 * i * f == N ? inner[i][f].times_minus_i()
                                    : inner[i][f] * kRoots.at[i * f];
      }
      dft(outer);
#pragma unroll
      for (int i = 0; i < kOuter; ++i) z[i * kInner + f] = outer[i];
    }
  }
}

/// z[t] *= exp(-i pi t half_turns). Powers magnify a root's error, so they start from two roots.
template <int N>
FLY_INLINE void twiddle(Complex (&z)[N], f32 half_turns) {
  Complex powers[N];
#pragma unroll
  for (int t = 1; t < N; ++t) {
    if (t == 1 || t == 4) {
      ::sincospif(half_turns * -t, &powers[t].im, &powers[t].re);
    } else {
      const int step = t > 4 ? 4 : 1;
      powers[t] = powers[t - step] * powers[step];
    }
    z[t] = z[t] * powers[t];
  }
}

template <class P>
concept FftProblem = requires(const typename P::Params& p, Index row, Index column, Complex z) {
  P::kRows;           // Of a block.
  P::kPitch;          // Between them in shared memory. It is odd, against bank conflicts.
  P::kThreads;        // In a block.
  P::kLoadsRunDown;   // Neighbouring threads load from neighbouring rows, and not along one.
  P::kStoresRunDown;  // The same for their stores.
  P::rows(p);
  P::columns(p);  // The frequencies that are stored, from 0 on.
  z = P::load(p, row, column);
  P::store(p, row, column, z);
};

template <FftProblem P, int... Radices>
class Fft {
  using Params = typename P::Params;
  static constexpr u32 kN = (Radices * ...);

 public:
  static FLY_INLINE void run(const Params& p) {
    pdl_launch_dependents();
    pdl_wait();
    pass<1, Radices...>(p);
  }

 private:
  /// A gap after every 16 spreads the strided stores of a pass over the banks.
  static FLY_INLINE f32* place(u32 row, u32 i) {
    return reinterpret_cast<f32*>(dynamic_shared_memory()) + 2 * (row * P::kPitch + i + i / 16);
  }

  /// Joins transforms of `Done` points into ones `Radix` times as long.
  template <u32 Done, int Radix, int... Later>
  static FLY_INLINE void pass(const Params& p) {
    constexpr bool kIsFirst = Done == 1, kIsLast = sizeof...(Later) == 0;
    constexpr bool kRunsDown = kIsLast ? P::kStoresRunDown : kIsFirst && P::kLoadsRunDown;
    constexpr u32 kOfRow = kN / Radix, kButterflies = P::kRows * kOfRow;
    Complex z[ceil_div<u32>(kButterflies, P::kThreads)][Radix];
    const auto for_own_butterflies = [&](auto visit) {
#pragma unroll
      for (u32 first = 0; first < kButterflies; first += P::kThreads) {
        const u32 i = first + threadIdx.x, row = kRunsDown ? i % P::kRows : i / kOfRow;
        const Index whole_row = Index(blockIdx.x) * P::kRows + row;
        if (i < kButterflies && whole_row < P::rows(p))
          visit(z[first / P::kThreads], row, whole_row, kRunsDown ? i / P::kRows : i % kOfRow);
      }
    };
    for_own_butterflies([&](Complex(&own)[Radix], u32 row, Index whole_row, u32 j) {
#pragma unroll
      for (u32 t = 0; t < Radix; ++t) {
        if constexpr (kIsFirst) {
          own[t] = P::load(p, whole_row, j + t * kOfRow);
        } else {
          const Pack<f32, 2> parts = load<2>(place(row, j + t * kOfRow));
          own[t] = {parts[0], parts[1]};
        }
      }
      if constexpr (!kIsFirst) twiddle(own, f32(j % Done) * (2.0F / (Done * Radix)));
      dft(own);
    });
    if constexpr (!kIsFirst && !kIsLast) __syncthreads();
    for_own_butterflies([&](const Complex(&own)[Radix], u32 row, Index whole_row, u32 j) {
#pragma unroll
      for (u32 t = 0; t < Radix; ++t) {
        const u32 to = (j / Done * Radix + t) * Done + j % Done;
        if constexpr (!kIsLast) {
          store(place(row, to), pack<f32, 2>({own[t].re, own[t].im}));
        } else if (Index(to) < P::columns(p)) {
          P::store(p, whole_row, to, own[t]);
        }
      }
    });
    if constexpr (!kIsLast) {
      __syncthreads();
      pass<Done * Radix, Later...>(p);
    }
  }
};

}  // namespace fly
