// A running softmax whose bits do not depend on where its tiles begin and end.
//
// Scores are in base 2, and sums are kept relative to a peak that is a whole number. A higher peak
// therefore scales them by a power of two, which rounds nothing, and it does not matter when that
// happens. A masked score weighs exactly zero. So a token's result depends only on the rows that it
// sees and on their order, which is that of their positions (see rows_by_position.h).
#pragma once

#include <cfloat>

#include "lanes.h"

namespace {

constexpr float LOG2_E = 1.44269504f;
constexpr float NO_PEAK = -FLT_MAX;  // It is finite, so that masked scores weigh 0 and not NaN.
// A weight of less than two to this power counts as zero, so that no product becomes a slow
// denormal. That is far below the last bit of a sum, which holds a weight of about 1 too.
constexpr float NEGLIGIBLE = -100;

// Two to the power of (x - peak), within 3e-7, for a peak that is whole. NaN stays NaN.
inline Broad power_of_two(Broad x, Broad peak) {
    constexpr float TAYLOR[] = {
        1.33335581e-3f, 9.61812911e-3f, 5.55041087e-2f, 0.240226507f, 0.693147181f, 1};
    const Broad whole = rounded(x), fraction = x - whole, exponent = whole - peak;
    Broad series = splat(1.54035304e-4f);
    for (const float coefficient : TAYLOR) {
        series = fused(series, fraction, splat(coefficient));
    }
    // Adding 1.5 * 2^23 leaves a whole number in the lowest bits of a float.
    const Broad power = Broad(BroadIntegers(exponent + (0x1.8p23f + 127)) << 23);
    return exponent < NEGLIGIBLE ? Broad{} : series * power;
}

// For `x` up to 88.
inline Broad exponential(Broad x) { return power_of_two(x * LOG2_E, Broad{}); }

// cap * tanh(scores / cap), or the scores themselves where the cap is zero.
inline Broad capped(Broad scores, float cap) {
    if (cap == 0) {
        return scores;
    }
    const Broad exponent = scores * (2 * LOG2_E / cap);
    return cap - 2 * cap / (power_of_two(exponent > 60 ? splat(60) : exponent, Broad{}) + 1);
}

// The state of a softmax in each lane.
struct Softmax {
    Broad peak;  // the highest score so far, rounded
    Broad weight;  // of all scores so far, relative to the peak

    // A sink is a first score that has no value. Minus infinity stands for none.
    static Softmax starting_with(float sink) {
        const Broad peak = larger(rounded(splat(sink)), splat(NO_PEAK));
        return { peak, power_of_two(splat(sink), peak) };
    }

    // Makes room for these scores, and gives the factor by which the sums of values must fade.
    Broad rise_to(Broad scores) {
        const Broad higher = larger(rounded(scores), peak), fade = power_of_two(peak, higher);
        peak = higher;
        weight *= fade;
        return fade;
    }

    Broad weigh(Broad scores) const { return power_of_two(scores, peak); }

    // The factor that turns the sums of values into the result.
    float share(int lane) const { return weight[lane] == 0 ? 0 : 1 / weight[lane]; }
};

}  // namespace
