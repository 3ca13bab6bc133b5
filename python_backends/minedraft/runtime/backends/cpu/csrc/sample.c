// The argmax of each row of scores plus its Gumbel noise. backends/noise.py defines the noise.
#include <math.h>

#include "kernels.h"

// No noise is lower than this.
#define LOWEST_NOISE -2.82f
// A token this far behind the leader adds nothing that matters to the confidence.
#define NEGLIGIBLE 10.f
#define COUNTERS 64

typedef struct {
    uint32_t noisy, seed_low, seed_high, position, choice;
} NoiseKey;

typedef struct {
    const float *scores;
    long stride;
    int count;
    const NoiseKey *keys;
    int64_t *tokens;
    float *confidence;
} Job;

// Philox4x32-10 for COUNTERS consecutive counters; token 4 * counter + i takes words[i].
static void philox(const NoiseKey *key, uint32_t first, uint32_t words[4][COUNTERS]) {
    for (uint32_t i = 0; i < COUNTERS; i++) {
        uint32_t a = first + i, b = key->position, c = key->choice, d = 0, low = key->seed_low, high = key->seed_high;
        UNROLL_LONG for (int round = 0; round < 10; round++) {
            uint64_t left = (uint64_t)a * 0xD2511F53, right = (uint64_t)c * 0xCD9E8D57;
            a = (uint32_t)(right >> 32) ^ b ^ low, b = right;
            c = (uint32_t)(left >> 32) ^ d ^ high, d = left;
            low += 0x9E3779B9, high += 0xBB67AE85;
        }
        words[0][i] = a, words[1][i] = b, words[2][i] = c, words[3][i] = d;
    }
}

static void sample_noisy(const float *scores, int count, const NoiseKey *key, int32_t *token, float *confidence) {
    float best = max_of(scores, count) + LOWEST_NOISE, total = 0;
    uint32_t words[4][COUNTERS];
    int32_t winner = -1;
    for (int first = 0; first < count; first += 4 * COUNTERS) {
        philox(key, first / 4, words);
        for (int i = 0; i < MIN(4 * COUNTERS, count - first); i++) {
            uint32_t word = words[i % 4][i / 4];
            // The leading zeros bound the noise, which spares most tokens two logarithms. A NaN is not skipped.
            if (scores[first + i] + 0.7f * (__builtin_clz(word | 1) + 2) < best - NEGLIGIBLE) continue;
            float uniform = MIN(((float)word + 0.5f) * 0x1p-32f, 1 - 0x1p-24f);
            float score = scores[first + i] - logf(-log1pf(-uniform));
            // The first `best` is below the winner's score, unless that is so large that the noise rounds away.
            if (score > best || (score == best && winner < 0)) total = total * expf(best - score) + 1, best = score, winner = first + i;
            else total += expf(score - best);
        }
    }
    *token = MAX(winner, 0);
    *confidence = 1 / total;
}

static void sample_greedy(const float *scores, int count, int32_t *token, float *confidence) {
    float best = max_of(scores, count);
    vf total = {0};
    for (int i = 0; i < count; i += LANES) {
        vf behind = load_some(scores + i, count - i, -INFINITY) - best;
        total += blend(behind == behind, exp_negative(behind), behind);  // exp_negative would turn a NaN into 0
    }
    while (*token < count - 1 && scores[*token] != best) ++*token;
    *confidence = 1 / sum_lanes(total);
}

static void sample_row(const void *argument, int row, int thread) {
    const Job *job = argument;
    const float *scores = job->scores + row * job->stride;
    int32_t token = 0;
    if (job->keys[row].noisy) sample_noisy(scores, job->count, &job->keys[row], &token, &job->confidence[row]);
    else sample_greedy(scores, job->count, &token, &job->confidence[row]);
    job->tokens[row] = token;
}

// `confidence` is the winner's share of the softmax of the scores, noise included.
// It is NaN if the row has a NaN or plus infinity, or only minus infinity.
EXPORT void md_sample(ThreadPool *pool, const float *scores, int rows, long stride, int count, const NoiseKey *keys,
                      int64_t *tokens, float *confidence) {
    Job job = {scores, stride, count, keys, tokens, confidence};
    parallel_for(pool, rows, sample_row, &job);
}
