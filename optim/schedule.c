#include "optim/schedule.h"

#include <math.h>

#define CYCLE_BETA2 0.99
#define MAX_GROWN_BETA1 0.999

/* Falls from 1 to 0 as `progress` goes from 0 to 1. */
static double half_cosine(double progress)
{
    return (1 + cos(M_PI * progress)) / 2;
}

static double interpolate(double from, double to, double fraction)
{
    return from + (to - from) * fraction;
}

static double rate_of(const cz_group_rates *rates, size_t group)
{
    return rates->values[group < rates->count ? group : 0];
}

/* Falls from 1 as `progress` rises from 0. */
static double fall(cz_curve curve, double progress, double n_cycles)
{
    if (curve == CZ_CURVE_COSINE)
        return half_cosine(2 * n_cycles * progress);
    return 1 - (curve == CZ_CURVE_SQRT ? sqrt(progress) : progress);
}

/* From 1 at the peak to 0 at the floor. */
static double stable_decay_height(const cz_schedule *schedule, double step)
{
    const double warmup = (double)schedule->warmup_steps;
    const double decay = (double)schedule->decay_steps;
    const double decay_start = schedule->has_stable_steps ? warmup + (double)schedule->stable_steps
                                                          : (double)schedule->total_steps - decay;
    if (step < warmup)
        return fall(schedule->warmup_curve, 1 - step / warmup, 0.5);
    if (step < decay_start)
        return 1;
    if (step < decay_start + decay)
        return fall(schedule->decay_curve, (step - decay_start) / decay, schedule->n_cycles);
    return 0;
}

/* The fraction of the peak rate in transformers' get_scheduler(). As there, a cosine without
 * restarts rises again past the last step. */
static double trainer_ratio(const cz_schedule *schedule, double step)
{
    const cz_schedule_type type = schedule->type;
    const double warmup = (double)schedule->warmup_steps;
    const double total = (double)schedule->total_steps;
    const double decay_steps = fmax(1, total - warmup);
    const double progress = (step - warmup) / decay_steps;
    const double remaining = fmax(0, (total - step) / decay_steps);
    const double n_cycles = schedule->n_cycles;

    if (type == CZ_SCHEDULE_WARMUP_STABLE_DECAY)
        return interpolate(schedule->end_ratio, 1, stable_decay_height(schedule, step));
    if (step < warmup && type == CZ_SCHEDULE_COSINE_WARMUP_WITH_MIN_LR)
        return interpolate(schedule->start_ratio, 1, step / fmax(1, warmup - 1));
    if (step < warmup)
        return step / warmup;
    switch (type) {
    case CZ_SCHEDULE_LINEAR:
        return remaining;
    case CZ_SCHEDULE_COSINE:
    case CZ_SCHEDULE_COSINE_WITH_MIN_LR:
        return interpolate(schedule->end_ratio, 1, fall(CZ_CURVE_COSINE, progress, n_cycles));
    case CZ_SCHEDULE_COSINE_WARMUP_WITH_MIN_LR:
        return interpolate(schedule->end_ratio, 1,
                           fall(CZ_CURVE_COSINE, (step - warmup + 1) / decay_steps, n_cycles));
    case CZ_SCHEDULE_COSINE_WITH_RESTARTS:
        return progress < 1 ? half_cosine(fmod(n_cycles * progress, 1)) : 0;
    case CZ_SCHEDULE_POLYNOMIAL:
        return interpolate(schedule->end_rate / schedule->peak_rate, 1,
                           step > total ? 0 : pow(remaining, schedule->power));
    case CZ_SCHEDULE_INVERSE_SQRT:
        return 1 / sqrt(1 + (step - warmup) / (double)schedule->timescale);
    default:
        return 1;
    }
}

/* DeepSpeed's Warmup schedulers start at step -1, and warm up for at least two steps. */
static double warmup_rate(const cz_schedule *schedule, size_t group, double step)
{
    const double warmup = fmax(2, (double)schedule->warmup_steps);
    const double total = (double)schedule->total_steps;
    const double decay_steps = fmax(1, total - warmup);
    const bool is_cosine = schedule->type == CZ_SCHEDULE_WARMUP_COSINE_LR;
    const double peak = is_cosine ? schedule->peak_rate : rate_of(&schedule->high, group);
    const double low = is_cosine ? peak * schedule->start_ratio : rate_of(&schedule->low, group);

    if (step < 0)
        return is_cosine ? 0 : low;
    if (step < warmup) {
        const bool is_linear = schedule->warmup_curve == CZ_CURVE_LINEAR;
        return interpolate(low, peak, is_linear ? step / warmup : log(step + 1) / log(warmup));
    }
    if (is_cosine) {
        const double progress = fmin(1, (step - warmup + 1) / decay_steps);
        return peak * fmax(0, interpolate(schedule->end_ratio, 1, half_cosine(progress)));
    }
    if (schedule->type == CZ_SCHEDULE_WARMUP_DECAY_LR)
        return interpolate(low, peak, fmax(0, (total - step) / decay_steps));
    return peak;
}

/* From 0 at the cycle's ends, and past it, to 1 at its top. */
static double cycle_height(const cz_cycle *cycle, uint64_t step)
{
    const uint64_t end = cycle->rise_steps + cycle->fall_steps;
    if (step >= end)
        return 0;
    const bool rises = step <= cycle->rise_steps;
    const double distance = (double)(rises ? step : end - step);
    const double length = (double)(rises ? cycle->rise_steps : cycle->fall_steps);
    const double n_stairs = (double)(rises ? cycle->rise_stairs : cycle->fall_stairs);
    return n_stairs > 0 ? floor(distance * n_stairs / length) / n_stairs : distance / length;
}

static double time_past_cycle(const cz_cycle *cycle, uint64_t step)
{
    const uint64_t end = cycle->rise_steps + cycle->fall_steps;
    return step > end && cycle->decay_steps > 0 ? (double)(step - end) / (double)cycle->decay_steps
                                                : 0;
}

static double cycle_rate(const cz_schedule *schedule, size_t group, uint64_t step)
{
    const cz_cycle *cycle = &schedule->cycle;
    const double rate = interpolate(rate_of(&schedule->low, group), rate_of(&schedule->high, group),
                                    cycle_height(cycle, step));
    return rate / (1 + cycle->rate_decay * time_past_cycle(cycle, step));
}

static double range_test_factor(const cz_range_test *test, uint64_t step)
{
    const double time = (double)step / (double)test->steps;
    return 1 + test->growth * (test->staircase ? floor(time) : time);
}

double cz_schedule_rate(const cz_schedule *schedule, size_t group, uint64_t n_updates)
{
    if (schedule->type == CZ_SCHEDULE_ONE_CYCLE)
        return cycle_rate(schedule, group, n_updates);
    if (schedule->type == CZ_SCHEDULE_RANGE_TEST)
        return rate_of(&schedule->low, group) * range_test_factor(&schedule->range_test, n_updates);
    if (cz_schedule_is_deepspeed(schedule->type))
        return warmup_rate(schedule, group, (double)n_updates - 1);
    if (schedule->type == CZ_SCHEDULE_CONSTANT)
        return schedule->peak_rate;
    return schedule->peak_rate * trainer_ratio(schedule, (double)n_updates);
}

void cz_schedule_betas(const cz_schedule *schedule, uint64_t n_updates, double *beta1,
                       double *beta2)
{
    const cz_cycle *cycle = &schedule->cycle;
    if (schedule->type != CZ_SCHEDULE_ONE_CYCLE || !cycle->moves_betas)
        return;
    /* As in DeepSpeed, the first update has the momentum of the cycle's top. */
    const double height = n_updates == 0 ? 1 : cycle_height(cycle, n_updates);
    const double in_cycle = interpolate(cycle->max_beta1, cycle->min_beta1, height);
    const double grown = in_cycle * (1 + cycle->beta1_growth * time_past_cycle(cycle, n_updates));
    /* From 1 on, Adam's mean would grow without bound. */
    *beta1 = fmin(grown, fmax(in_cycle, MAX_GROWN_BETA1));
    *beta2 = CYCLE_BETA2;
}
