// The whole forward pass of a Llama-shaped model in one call. Activations are float32.
#include <math.h>

#include "kernels.h"

typedef struct {
    const float *attention_norm, *mlp_norm;
    const float *query_norm, *key_norm;  // per head, or NULL
    Linear qkv, output, gate_up, down;
    Attention attention;
} Layer;

typedef struct {
    const Layer *layers;
    const float *final_norm;
    const float *rotations;  // [positions][cos, sin][head_dim / 2]
    const int32_t *taps;     // for each feature: after how many layers, or one more than there are for the final norm's
    Linear head;
    int32_t layer_count, tap_count;
    float epsilon;
} Llama;

typedef struct {
    const Llama *model;
    const Layer *layer;
    const Pass *pass;
    const float *norm;
    float *hidden, *projected, *input;  // `input` feeds the next linear layer, which fills `projected`
} Job;

static void normalise(const float *x, const float *weight, long count, float epsilon, float *out) {
    vf squares = {0};
    for (long i = 0; i < count; i += LANES) {
        vf value = load_some(x + i, count - i, 0);
        squares = fmadd(value, value, squares);
    }
    float scale = 1 / sqrtf(sum_lanes(squares) / count + epsilon);
    for (long i = 0; i < count; i++) out[i] = x[i] * scale * weight[i];
}

static void normalise_row(const void *argument, int row, int thread) {
    const Job *job = argument;
    long width = job->model->head.inputs;
    normalise(job->hidden + row * width, job->norm, width, job->model->epsilon, job->input + row * width);
}

static void rotate_row(const void *argument, int row, int thread) {
    const Job *job = argument;
    const Layer *layer = job->layer;
    const long dim = layer->attention.head_dim, half = dim / 2;
    const float *cosines = job->model->rotations + job->pass->positions[row] * dim, *sines = cosines + half;
    for (int head = 0; head < layer->attention.heads + layer->attention.kv_heads; head++) {
        float *x = job->projected + (long)row * layer->qkv.outputs + head * dim;
        const float *norm = head < layer->attention.heads ? layer->query_norm : layer->key_norm;
        if (norm) normalise(x, norm, dim, job->model->epsilon, x);
        for (long i = 0; i < half; i++) {
            float low = x[i], high = x[half + i];
            x[i] = low * cosines[i] - high * sines[i];
            x[half + i] = high * cosines[i] + low * sines[i];
        }
    }
}

// SiLU of the gate, times the up projection.
static void gate_row(const void *argument, int row, int thread) {
    const Job *job = argument;
    const long width = job->layer->down.inputs;
    const float *gates = job->projected + 2 * row * width, *ups = gates + width;
    for (long i = 0; i < width; i += LANES) {
        vf gate = load_some(gates + i, width - i, 0);
        vf decay = exp_negative((vf)((vu)gate | 0x80000000));
        vf sigmoid = blend(gate > splat(0), splat(1), decay) / (decay + 1);
        store_some(job->input + row * width + i, width - i, gate * sigmoid * load_some(ups + i, width - i, 0));
    }
}

static void keep_rows(float *matrix, long width, const int32_t *rows, int count) {
    for (int i = 0; i < count; i++) memmove(matrix + i * width, matrix + rows[i] * width, 4 * width);
}

static void tap(const Llama *model, int depth, const float *stream, long rows, float *features) {
    long width = model->head.inputs;
    for (int i = 0; i < model->tap_count; i++)
        for (long row = 0; row < rows && model->taps[i] == depth; row++)
            memcpy(features + (row * model->tap_count + i) * width, stream + row * width, 4 * width);
}

static int taps_the_end(const Llama *model) {
    for (int i = 0; i < model->tap_count; i++) if (model->taps[i] >= model->layer_count) return 1;
    return 0;
}

// `hidden` holds the embeddings, [tokens][width], and is overwritten. `wanted` lists, in
// ascending order, the tokens whose logits go to logits[wanted_count][vocabulary].
// `features` is [tokens][tap_count][width].
EXPORT void md_llama(Team *team, const Llama *model, const Pass *pass, float *hidden, const int32_t *wanted,
                     int wanted_count, float *logits, float *features) {
    const Layer *first = model->layers;
    long rows = pass->tokens, width = model->head.inputs;
    long projected = ROUND_UP(rows * MAX(first->qkv.outputs, first->gate_up.outputs), LANES);
    long input = rows * MAX(width, MAX(first->output.inputs, first->down.inputs));
    Job job = {.model = model, .pass = pass, .hidden = hidden};
    job.projected = team_scratch(team, FORWARD_SCRATCH, 4 * (projected + input));
    job.input = job.projected + projected;

    for (int i = 0; i < model->layer_count; i++) {
        const Layer *layer = job.layer = &model->layers[i];
        const Attention *a = &layer->attention;
        tap(model, i, hidden, rows, features);
        job.norm = layer->attention_norm;
        team_run(team, rows, normalise_row, &job);
        md_linear(team, &layer->qkv, job.input, rows, job.projected, 0);
        team_run(team, rows, rotate_row, &job);
        Heads queries = {job.projected, layer->qkv.outputs}, keys = queries, values = queries;
        keys.data += a->heads * a->head_dim;
        values.data += (a->heads + a->kv_heads) * a->head_dim;
        md_store(team, a, pass, keys, values);
        md_attend(team, a, pass, queries, NULL, job.input);
        if (i == model->layer_count - 1 && !taps_the_end(model)) {
            // Every key is stored now, so only the wanted rows need to go on.
            rows = wanted_count;
            if (!rows) return;
            keep_rows(hidden, width, wanted, rows);
            keep_rows(job.input, layer->output.inputs, wanted, rows);
        }
        md_linear(team, &layer->output, job.input, rows, hidden, 1);
        job.norm = layer->mlp_norm;
        team_run(team, rows, normalise_row, &job);
        md_linear(team, &layer->gate_up, job.input, rows, job.projected, 0);
        team_run(team, rows, gate_row, &job);
        md_linear(team, &layer->down, job.input, rows, hidden, 1);
    }
    job.norm = model->final_norm;
    team_run(team, rows, normalise_row, &job);
    if (taps_the_end(model)) {
        tap(model, model->layer_count, hidden, rows, features);
        tap(model, model->layer_count + 1, job.input, rows, features);
        keep_rows(job.input, width, wanted, wanted_count);
    }
    md_linear(team, &model->head, job.input, wanted_count, logits, 0);
}
