// NVIDIA's instructions, from the PTX manual. tools/emulated_ptx.py turns each asm statement of the
// platform's headers into a call of ptx<"its text">(its outputs and inputs, in order). An
// instruction that is missing here does not compile.
#pragma once

#include <array>
#include <bit>
#include <cstring>
#include <limits>
#include <string_view>
#include <tuple>
#include <vector>

#include "emulator.h"

namespace emulator {

// The copy's target holds NaN from now until it lands, so reading it early and reusing a stage that
// somebody still reads both show.
void cp_async(uint32_t address, const void* source, size_t bytes, size_t present);

// An address in another block's shared memory has that block's rank plus 1 from this bit on.
inline constexpr int kRankShift = 24;
// An mbarrier is modelled as the count of bytes that it still waits for.
int64_t& pending_bytes(uint32_t mbarrier);
void st_async(uint32_t address, uint32_t word, uint32_t mbarrier);

// Four 8 x 8 matrices of 16-bit elements. Each lane gives the address of one of their rows.
std::array<uint32_t, 4> ldmatrix(uint32_t address, bool transposed);

// D += A B, where each lane passes its own fragments.
void mma_m16n8k16(bool bfloat16, const std::array<float*, 4>& d, const std::array<uint32_t, 4>& a,
                  const std::array<uint32_t, 2>& b);
void mma_m16n8k8(const std::array<double*, 4>& d, const std::array<double, 4>& a,
                 const std::array<double, 2>& b);
void mma_m8n8k4(const std::array<double*, 2>& d, double a, double b);

struct WgmmaMatrix {
  uint64_t descriptor;
  bool transposed;
};

// The accumulators change when the instruction is awaited. Its operands must not change until then.
void wgmma(bool bfloat16, std::vector<float*> d, WgmmaMatrix a, WgmmaMatrix b);
// The same with each lane's fragment of A. Without `adds`, it ignores what D holds.
void wgmma(bool bfloat16, std::vector<float*> d, const std::array<uint32_t, 4>& a, WgmmaMatrix b,
           bool adds);

template <size_t kSize>
struct Text {
  char characters[kSize];

  constexpr Text(const char (&text)[kSize]) { std::copy_n(text, kSize, characters); }
  constexpr bool is(std::string_view name) const {
    return std::string_view(characters).starts_with(name);
  }
  constexpr bool has(std::string_view part) const {
    return std::string_view(characters).find(part) != std::string_view::npos;
  }
};

template <class Real>
Real flushed(Real x) {
  return fabs(x) < std::numeric_limits<Real>::min() ? x * 0 : x;
}

inline uint32_t half_bits(float x) { return std::bit_cast<uint16_t>(static_cast<_Float16>(x)); }

inline uint32_t bfloat16_bits(float x) {
  const auto bits = std::bit_cast<uint32_t>(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// The instructions that compute one number from others. `x` may also be their first input.
template <Text kText, class Result, class... Inputs>
void compute(Result& x, Inputs... inputs) {
  [[maybe_unused]] const std::array<double, 2> in{static_cast<double>(inputs)...};
  [[maybe_unused]] const auto apply = [&](auto f) {
    x = kText.has(".ftz") ? flushed(f(flushed(x))) : f(x);
  };
  if constexpr (kText.is("cvt.f32.f16 ")) {
    x = std::bit_cast<_Float16>(static_cast<uint16_t>(in[0]));
  } else if constexpr (kText.is("cvt.rn.f16x2.f32 ")) {
    x = half_bits(in[0]) << 16 | half_bits(in[1]);
  } else if constexpr (kText.is("cvt.rn.bf16x2.f32 ")) {
    x = bfloat16_bits(in[0]) << 16 | bfloat16_bits(in[1]);
  } else if constexpr (kText.is("rcp.approx.ftz.f64 ")) {  // It computes only the upper word.
    x = std::bit_cast<double>(std::bit_cast<uint64_t>(flushed(1 / flushed(in[0]))) >> 32 << 32);
  } else if constexpr (kText.is("rsqrt.approx.ftz.f64 ")) {
    x = std::bit_cast<double>(std::bit_cast<uint64_t>(1 / std::sqrt(flushed(in[0]))) >> 32 << 32);
  } else if constexpr (kText.is("rcp.approx.")) {
    apply([](float a) { return 1 / a; });
  } else if constexpr (kText.is("rsqrt.approx.")) {
    apply([](float a) { return 1 / sqrtf(a); });
  } else if constexpr (kText.is("sqrt.approx.")) {
    apply(sqrtf);
  } else if constexpr (kText.is("ex2.approx.")) {
    apply(exp2f);
  } else if constexpr (kText.is("lg2.approx.")) {
    apply(log2f);
  } else if constexpr (kText.is("div.full.f32 ")) {
    x /= in[0];
  } else {
    static_assert(kText.is("max.NaN.f32 "), "the emulator does not know this instruction");
    x = isnan(x) || x > in[0] ? x : in[0];
  }
}

// The addresses of kSize operands, from kFirst on.
template <size_t kFirst, size_t kSize, class Operands>
auto addresses(const Operands& operands) {
  return [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    return std::array{&std::get<kFirst + kIndex>(operands)...};
  }(std::make_index_sequence<kSize>{});
}

template <Text kText, class... Operands>
void ptx(Operands&&... all) {
  using std::get;
  constexpr size_t kCount = sizeof...(all);
  [[maybe_unused]] const auto x = std::tie(all...);
  if constexpr (kText.is("cp.async.cg.shared.global ")) {
    cp_async(get<0>(x), get<1>(x), 16, get<2>(x));
  } else if constexpr (kText.is("cp.async.ca.shared.global ")) {
    cp_async(all...);
  } else if constexpr (kText.has("setp.eq.u32 absent, %3, 0; cp.async.")) {
    cp_async(get<0>(x), get<1>(x), get<2>(x), get<3>(x) != 0 ? get<2>(x) : 0);
  } else if constexpr (kText.is("cp.async.commit_group; cp.async.wait_group ")) {
    commit_group(Unit::kCopy);
    await_groups(Unit::kCopy, all...);
  } else if constexpr (kText.is("ld.global.u16 ")) {
    get<0>(x) = *get<1>(x);
  } else if constexpr (kText.is("st.global.v4.b32 ") || kText.is("st.global.v2.b32 ")) {
    [](void* target, auto... words) {
      const std::array vector{words...};
      expect(reinterpret_cast<uintptr_t>(target) % sizeof(vector) == 0, "a store is misaligned");
      std::memcpy(target, &vector, sizeof(vector));
    }(all...);
  } else if constexpr (kText.is("ldmatrix.sync.aligned.m8n8.x4.")) {
    std::tie(get<0>(x), get<1>(x), get<2>(x), get<3>(x)) =
        std::tuple_cat(ldmatrix(get<4>(x), kText.has(".trans")));
  } else if constexpr (kText.is("mma.sync.aligned.m16n8k16.row.col.f32.")) {
    mma_m16n8k16(kText.has(".bf16"), addresses<0, 4>(x),
                 {get<4>(x), get<5>(x), get<6>(x), get<7>(x)}, {get<8>(x), get<9>(x)});
  } else if constexpr (kText.is("mma.sync.aligned.m16n8k8.row.col.f64.")) {
    mma_m16n8k8(addresses<0, 4>(x), {get<4>(x), get<5>(x), get<6>(x), get<7>(x)},
                {get<8>(x), get<9>(x)});
  } else if constexpr (kText.is("mma.sync.aligned.m8n8k4.row.col.f64.")) {
    mma_m8n8k4(addresses<0, 2>(x), get<2>(x), get<3>(x));
  } else if constexpr (kText.is("wgmma.mma_async.sync.aligned.m64n") && kText.has(" 1, 1, 1, ")) {
    // The sums are followed by two descriptors, and then by whether each operand is transposed.
    const auto sums = addresses<0, kCount - 4>(x);
    wgmma(kText.has(".bf16"), {sums.begin(), sums.end()},
          {get<kCount - 4>(x), get<kCount - 2>(x) != 0},
          {get<kCount - 3>(x), get<kCount - 1>(x) != 0});
  } else if constexpr (kText.is("wgmma.mma_async.sync.aligned.m64n") && kText.has("}, {%")) {
    // The sums are followed by a fragment, a descriptor, whether the instruction adds, and whether
    // B is transposed.
    const auto sums = addresses<0, kCount - 7>(x);
    wgmma(kText.has(".bf16"), {sums.begin(), sums.end()},
          {get<kCount - 7>(x), get<kCount - 6>(x), get<kCount - 5>(x), get<kCount - 4>(x)},
          {get<kCount - 3>(x), get<kCount - 1>(x) != 0}, get<kCount - 2>(x) != 0);
  } else if constexpr (kText.is("wgmma.commit_group.")) {
    commit_group(Unit::kWgmma);
  } else if constexpr (kText.is("wgmma.wait_group.")) {
    await_groups(Unit::kWgmma, all...);
    exchange(&kCount, 0);  // The wave waits as one.
  } else if constexpr (kText.is("barrier.cluster.wait;")) {
    cluster_barrier();
  } else if constexpr (kText.is("mbarrier.init.")) {
    pending_bytes(get<0>(x)) = get<1>(x);
  } else if constexpr (kText.is("mapa.")) {
    get<0>(x) |= (get<1>(x) + 1) << kRankShift;
  } else if constexpr (kText.is("st.async.")) {
    st_async(all...);
  } else if constexpr (kText.has("mbarrier.try_wait.")) {
    cluster_barrier();
    expect(pending_bytes(get<1>(x)) == 0, "an mbarrier got other bytes than it expected");
    get<0>(x) = 1;
  } else if constexpr (kText.is("exit;")) {
    leave_block();
  } else if constexpr (kText.is("barrier.cluster.arrive") || kText.is("griddepcontrol.") ||
                       kText.is("fence.proxy.async") || kText.is("wgmma.fence.") ||
                       kText.has("prefetch.") || kText.is("setmaxnreg.") || !kText.characters[0]) {
    // Nothing that the emulator models depends on these.
  } else {
    compute<kText>(all...);
  }
}

}  // namespace emulator
