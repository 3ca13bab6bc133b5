// The whole forward pass of a decoder, such as Llama, Gemma or Qwen3.5, in one call. Activations are float32.
#include "llama.h"

#include <math.h>

#include "kv_cache.h"

#define PIECE 4096  // elements in one task of an elementwise step

typedef struct {
    const Llama *model;
    const Layer *layer;
    const AttentionMetadata *metadata;
    const AdapterRows *adapters;  // of the rows that continue, or NULL
    const float *norm;
    long rows, width;
    float *hidden, *projected, *input;  // `input` feeds the next linear layer, which fills `projected`
    float *logits;
    const int32_t *logits_indices;
    int logits_count;
} Job;

void rms_norm(const float *x, const float *weight, long count, float epsilon, float *out) {
    vf squares = {0};
    for (long i = 0; i < count; i += LANES) {
        vf value = load_some(x + i, count - i, 0);
        squares = fmadd(value, value, squares);
    }
    float scale = 1 / sqrtf(sum_lanes(squares) / count + epsilon);
    for (long i = 0; i < count; i++) out[i] = x[i] * scale * weight[i];
}

static void rms_norm_row(const void *argument, int row, int thread) {
    const Job *job = argument;
    rms_norm(job->hidden + row * job->width, job->norm, job->width, job->model->epsilon, job->input + row * job->width);
}

static void normalise(ThreadPool *pool, Job *job, const float *norm) {
    job->norm = norm;
    parallel_for(pool, job->rows, rms_norm_row, job);
}

// Applies a linear layer and its adapters to `input`.
static void project(ThreadPool *pool, const Job *job, const Linear *linear, const Lora *lora, float *y, int accumulate) {
    md_linear(pool, linear, job->input, job->rows, y, accumulate);
    md_lora(pool, lora, job->adapters, job->input, job->rows, y);
}

static void add_residual_row(const void *argument, int row, int thread) {
    const Job *job = argument;
    float *restrict x = job->projected + row * job->width, *restrict hidden = job->hidden + row * job->width;
    const float scale = job->model->residual_scale;
    if (job->norm) rms_norm(x, job->norm, job->width, job->model->epsilon, x);
    for (long i = 0, width = job->width; i < width; i++) hidden[i] += x[i] * scale;
}

// Applies the last linear layer of attention or of the MLP, and adds the result to the residual stream.
static void project_to_residual(ThreadPool *pool, Job *job, const Linear *linear, const Lora *lora, const float *norm) {
    if (!norm && job->model->residual_scale == 1) return project(pool, job, linear, lora, job->hidden, 1);
    project(pool, job, linear, lora, job->projected, 0);
    job->norm = norm;
    parallel_for(pool, job->rows, add_residual_row, job);
}

// Where the queries start in a row of `qkv_proj`, once its gates are in front of them.
INLINE long gates_width(const Job *job) { return job->model->gated_attention ? job->layer->o_proj.inputs : 0; }

// Turns [heads][query, gate][dim] into [gate, query][heads][dim].
static void move_gates_first(float *row, long heads, long dim) {
    float queries[heads * dim];
    for (long head = 0; head < heads; head++) {
        memcpy(queries + head * dim, row + 2 * head * dim, 4 * dim);
        memcpy(row + head * dim, row + (2 * head + 1) * dim, 4 * dim);
    }
    memcpy(row + heads * dim, queries, sizeof queries);
}

// Applies the per-head norms and RoPE, where the layer has them, to one token's queries and keys.
static void rope_row(const void *argument, int row, int thread) {
    const Job *job = argument;
    const Layer *layer = job->layer;
    const long dim = layer->attention.head_dim, half = job->model->rotary_dim / 2;
    float *projected = job->projected + (long)row * layer->qkv_proj.outputs;
    if (job->model->gated_attention) move_gates_first(projected, layer->attention.heads, dim);
    for (int head = 0; head < layer->attention.heads + layer->attention.kv_heads; head++) {
        float *x = projected + gates_width(job) + head * dim;
        const float *norm = head < layer->attention.heads ? layer->query_norm : layer->key_norm;
        if (norm) rms_norm(x, norm, dim, job->model->epsilon, x);
        if (job->model->query_scales && head < layer->attention.heads)
            for (long i = 0; i < dim; i++) x[i] *= job->model->query_scales[job->metadata->positions[row]];
        if (!layer->cos_sin_cache) continue;
        const float *table = layer->cos_sin_cache + job->metadata->positions[row] * 2 * half;
        for (long i = 0; i < half; i += LANES) {
            const long left = half - i;
            const vf low = load_some(x + i, left, 0), high = load_some(x + half + i, left, 0);
            const vf cosines = load_some(table + i, left, 0), sines = load_some(table + half + i, left, 0);
            store_some(x + i, left, low * cosines - high * sines);
            store_some(x + half + i, left, high * cosines + low * sines);
        }
    }
}

static void gate_attention_row(const void *argument, int row, int thread) {
    const Job *job = argument;
    const long width = gates_width(job);
    const float *gates = job->projected + (long)row * job->layer->qkv_proj.outputs;
    float *x = job->input + row * width;
    for (long i = 0; i < width; i += LANES) store_some(x + i, width - i, load_some(x + i, width - i, 0) * sigmoid(load_some(gates + i, width - i, 0)));
}

static void activate_piece(const void *argument, int task, int thread) {
    const Job *job = argument;
    const long width = job->layer->down_proj.inputs, pieces = CEIL_DIV(width, PIECE), row = task / pieces, first = task % pieces * PIECE;
    const float *gates = job->projected + 2 * row * width, *ups = gates + width;
    float *out = job->input + row * width;
    const int activation = job->model->activation;
    for (long i = first; i < MIN(width, first + PIECE); i += LANES)
        store_some(out + i, width - i, activate(load_some(gates + i, width - i, 0), load_some(ups + i, width - i, 0), activation));
}

// Scales and soft-caps logits. Those of tokens that a drafter does not score stay at -infinity.
static void cap_logits_piece(const void *argument, int task, int thread) {
    const Job *job = argument;
    const long count = job->rows * job->model->lm_head.outputs;
    const float scale = job->model->logit_scale, cap = job->model->logit_softcap;
    for (long i = (long)task * PIECE; i < MIN(count, (task + 1L) * PIECE); i += LANES) {
        vf x = load_some(job->logits + i, count - i, 0) * scale;
        if (cap) x = blend(x > splat(-INFINITY), hyperbolic_tangent(x / cap) * cap, x);
        store_some(job->logits + i, count - i, x);
    }
}

// Moves the listed rows, which must ascend, to the top of the matrix.
static void keep_rows(float *matrix, long width, const int32_t *rows, int count) {
    for (int i = 0; i < count; i++) if (rows[i] != i) memcpy(matrix + i * width, matrix + rows[i] * width, 4 * width);
}

typedef struct {
    const float *source;
    float *out;
    long width, out_stride;
} Copy;

static void copy_row(const void *argument, int row, int thread) {
    const Copy *copy = argument;
    memcpy(copy->out + row * copy->out_stride, copy->source + row * copy->width, 4 * copy->width);
}

static void copy_hidden_states(ThreadPool *pool, const Job *job, int depth, const float *source, float *hidden_states) {
    for (int i = 0, count = job->model->output_count; i < count; i++)
        if (job->model->output_depths[i] == depth)
            parallel_for(pool, job->rows, copy_row, &(Copy){source, hidden_states + i * job->width, job->width, count * job->width});
}

// Whether a hidden state is returned from after the last layer, which must then run for every token.
static int needs_last_layer(const Llama *model) {
    for (int i = 0; i < model->output_count; i++) if (model->output_depths[i] >= model->layer_count) return 1;
    return 0;
}

// Goes on with only the rows that need logits, in the residual stream and in `matrix`.
static void keep_logit_rows(Job *job, float *matrix, long width) {
    keep_rows(job->hidden, job->width, job->logits_indices, job->logits_count);
    keep_rows(matrix, width, job->logits_indices, job->logits_count);
    job->rows = job->logits_count, job->adapters = job->model->logit_adapters;
}

// Moves `sibling_kv` from the first layer's part to this layer's.
static AttentionMetadata layer_metadata(const Llama *model, const Layer *layer, AttentionMetadata metadata) {
    if (metadata.siblings) metadata.sibling_kv += (layer - model->layers) * metadata.siblings * 2 * kv_width(&layer->attention);
    return metadata;
}

// Turns `projected` into the result of attention, in `input`. With `kept`, which has room for two integers for each
// logit, only the rows that need logits attend.
static void attend(ThreadPool *pool, Job *job, int32_t *kept) {
    const Layer *layer = job->layer;
    const Attention *a = &layer->attention;
    const Heads queries = {job->projected + gates_width(job), layer->qkv_proj.outputs};
    AttentionMetadata attending = layer_metadata(job->model, layer, *job->metadata);
    if (layer->latent) {
        store_latents(pool, layer->latent, a, job->metadata, layer->cos_sin_cache, queries);
    } else {
        parallel_for(pool, job->rows, rope_row, job);
        const Heads keys = {queries.data + a->heads * a->head_dim, queries.stride};
        md_store(pool, a, &attending, keys, (Heads){keys.data + a->kv_heads * a->head_dim, keys.stride});
    }
    if (kept) {
        const int count = attending.tokens = job->logits_count;
        for (int row = 0; row < count; row++) {
            kept[row] = job->metadata->positions[job->logits_indices[row]];
            kept[count + row] = job->metadata->request_indices[job->logits_indices[row]];
        }
        attending.positions = kept, attending.request_indices = kept + count;
        keep_logit_rows(job, job->projected, queries.stride);
        if (!count) return;
    }
    if (layer->latent) return attend_latents(pool, layer->latent, a, &attending, job->adapters, layer->cos_sin_cache, queries, job->input);
    md_attend(pool, a, &attending, queries, NULL, job->input);
    if (job->model->gated_attention) parallel_for(pool, job->rows, gate_attention_row, job);
}

// The same for a gated delta net. `input` still has the layer's input.
static void run_delta_net(ThreadPool *pool, Job *job, const int32_t *committed_ends) {
    const Layer *layer = job->layer;
    const long width = layer->qkv_proj.outputs, heads = layer->delta_net->value_heads;
    float *gates = job->projected + job->rows * width;
    project(pool, job, &layer->gates_proj, layer->gates_lora, gates, 0);
    const DeltaInputs inputs = {{job->projected, width}, {job->projected + width - layer->o_proj.inputs, width}, {gates, 2 * heads}, {gates + heads, 2 * heads}};
    md_delta_rule(pool, layer->delta_net, job->metadata, committed_ends, &inputs, job->input);
}

static void feed_forward(ThreadPool *pool, Job *job) {
    const Layer *layer = job->layer;
    normalise(pool, job, layer->mlp_norm);
    if (layer->moe) return md_moe(pool, layer->moe, job->adapters, job->input, job->rows, job->hidden, 1);
    const int has_adapter = layer->gate_up_lora && job->adapters;
    if (!has_adapter && gated_linear(pool, &layer->gate_up_proj, job->input, job->rows, job->model->activation, job->projected)) {
        Job swapped = *job;  // the activations are in `projected`, so the two buffers change places
        swapped.input = job->projected, swapped.projected = job->input;
        return project_to_residual(pool, &swapped, &layer->down_proj, layer->down_lora, layer->mlp_output_norm);
    }
    project(pool, job, &layer->gate_up_proj, layer->gate_up_lora, job->projected, 0);
    parallel_for(pool, job->rows * CEIL_DIV(layer->down_proj.inputs, PIECE), activate_piece, job);
    project_to_residual(pool, job, &layer->down_proj, layer->down_lora, layer->mlp_output_norm);
}

void md_llama(ThreadPool *pool, const Llama *model, const AttentionMetadata *metadata, const int32_t *committed_ends, float *hidden,
              const int32_t *logits_indices, int logits_count, float *logits, float *hidden_states) {
    const long tokens = metadata->tokens, width = model->lm_head.inputs;
    long outputs = width, inputs = width;
    for (const Layer *layer = model->layers; layer < model->layers + model->layer_count; layer++) {
        outputs = MAX(outputs, MAX(layer->qkv_proj.outputs + layer->gates_proj.outputs, layer->gate_up_proj.outputs));
        inputs = MAX(inputs, MAX(layer->o_proj.inputs, layer->down_proj.inputs));
    }
    const long projected = ROUND_UP(tokens * outputs, LANES), input = tokens * inputs;
    Job job = {.model = model, .metadata = metadata, .rows = tokens, .width = width, .hidden = hidden, .logits = logits};
    job.logits_indices = logits_indices, job.logits_count = logits_count, job.adapters = model->token_adapters;
    job.projected = get_scratch(pool, FORWARD_SCRATCH, 4 * (projected + input + 2 * logits_count));
    job.input = job.projected + projected;

    for (int i = 0; i < model->layer_count; i++) {
        const Layer *layer = job.layer = &model->layers[i];
        // Once the last layer has updated its cache, only the rows that need logits continue.
        const int drops_rows = i == model->layer_count - 1 && !needs_last_layer(model);
        copy_hidden_states(pool, &job, i, hidden, hidden_states);
        normalise(pool, &job, layer->attention_norm);
        project(pool, &job, &layer->qkv_proj, layer->qkv_lora, job.projected, 0);
        if (layer->delta_net) {
            run_delta_net(pool, &job, committed_ends);
            if (drops_rows) keep_logit_rows(&job, job.input, layer->o_proj.inputs);
        } else {
            attend(pool, &job, drops_rows ? (int32_t *)(job.input + input) : NULL);
        }
        if (!job.rows) return;
        project_to_residual(pool, &job, &layer->o_proj, layer->o_lora, layer->attention_output_norm);
        feed_forward(pool, &job);
    }
    normalise(pool, &job, model->final_norm);
    if (needs_last_layer(model)) {
        copy_hidden_states(pool, &job, model->layer_count, hidden, hidden_states);
        copy_hidden_states(pool, &job, model->layer_count + 1, job.input, hidden_states);
        keep_logit_rows(&job, job.input, width);
    }
    project(pool, &job, &model->lm_head, model->lm_head_lora, logits, 0);
    if (model->logit_scale != 1 || model->logit_softcap)
        parallel_for(pool, CEIL_DIV(job.rows * model->lm_head.outputs, PIECE), cap_logits_piece, &job);
}

void md_store_sibling(ThreadPool *pool, const Llama *model, const AttentionMetadata *metadata, int token) {
    AttentionMetadata alone = *metadata;
    alone.positions += token, alone.request_indices += token, alone.tokens = 1, alone.siblings = 0;
    for (const Layer *layer = model->layers; layer < model->layers + model->layer_count; layer++) {
        const AttentionMetadata of_layer = layer_metadata(model, layer, *metadata);
        const float *keys = sibling_kv(&layer->attention, &of_layer, token, 0);
        md_store(pool, &layer->attention, &alone, (Heads){keys}, (Heads){keys + kv_width(&layer->attention)});
    }
}
