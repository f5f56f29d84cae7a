//! The measured arrivals, as rates from which a long run at any load is drawn.
//!
//! Squeezing the window's own arrivals would shorten its bursts, and copying them would make bursts
//! of chance. So the window is cut where its rate really changed, and arrivals are drawn anew at
//! each piece's rate, as evenly or unevenly as they came.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use gpublame_telemetry::stats::mean;
use gpublame_telemetry::time::{MINUTE, Window, ms};
use rand::RngExt;
use rand::rngs::Xoshiro256PlusPlus as Random;
use rand_distr::{Distribution, Gamma};

use super::learn::Learnt;
use super::observe::Observed;
use gpublame_pool::engine::Arrival;

/// The most places at which the rate may change.
const MAX_CELLS: usize = 1500;
/// What a change must add to the log-likelihood. Chance gives one in about a tenth of all windows.
const CHANGE_COST: f64 = 6.0;
/// The most arrivals of a stream that its mean is taken from.
const MAX_AVERAGED: usize = 2000;
/// The peak is the busiest stretch of this length.
pub const PEAK_NS: i64 = 10 * MINUTE;
/// What strikes more than this share of the traces is how the cluster works, and no incident.
const MOST_STRUCK: f64 = 0.75;
/// A long window is shortened to fit a run, but no piece of it below this.
const SHORTEST_PIECE_MS: f64 = 30_000.0;

/// A stretch in which the verifications, or the other calls, came at one rate.
#[derive(Debug, Clone)]
struct Block {
    window: Window,
    /// Weighted arrivals a millisecond.
    rate: f64,
    /// The places in `Traffic::kinds` of those that were seen in it, or of all.
    seen: std::ops::Range<usize>,
}

#[derive(Debug, Clone)]
struct Stream {
    blocks: Vec<Block>,
    /// The kind of each arrival, in order.
    kinds: Arc<[usize]>,
    /// Of the gamma distribution of the gaps: 1 for chance, more if they are paced, less if they come in clumps.
    shape: f64,
}

#[derive(Debug, Clone)]
pub struct Traffic {
    /// Incidents struck so many of the verifications that their work is drawn too.
    pub is_mostly_struck: bool,
    /// The verifications first.
    streams: Vec<Stream>,
    /// The templates of each kind of trace.
    templates: Vec<Arc<[usize]>>,
    kinds: Kinds,
    /// Times with no data at all lie between them.
    pub windows: Vec<Window>,
}

/// The places at which the rate changes, by Bayesian blocks, with the first and the last.
fn cuts(times: &[i64], window: Window) -> Vec<(usize, i64)> {
    let step = times.len().div_ceil(MAX_CELLS).max(1);
    let inner = (step..times.len()).step_by(step).map(|at| (at, times[at - 1].midpoint(times[at])));
    let edges: Vec<(usize, i64)> =
        [(0, window.since)].into_iter().chain(inner).chain([(times.len(), window.until)]).collect();
    let (mut best, mut open) = (vec![(0.0, 0)], vec![0]);
    for (end, &(count, time)) in edges.iter().enumerate().skip(1) {
        let fit = |start: usize| {
            let arrivals = (count - edges[start].0) as f64;
            // No burst is taken to be shorter than a second. Those are clumps.
            best[start].0 + arrivals * (arrivals / ms(time - edges[start].1).max(1e3)).ln()
        };
        let fits: Vec<(f64, usize)> = open.iter().map(|&start| (fit(start), start)).collect();
        let (score, start) =
            fits.iter().copied().max_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or_default();
        best.push((score - CHANGE_COST, start));
        // A start that is so far behind can never win again.
        open = fits
            .into_iter()
            .filter(|fit| fit.0 >= score - CHANGE_COST)
            .map(|fit| fit.1)
            .chain([end])
            .collect();
    }
    let mut chosen: Vec<_> =
        std::iter::successors(Some(edges.len() - 1), |&end| (end > 0).then(|| best[end].1))
            .map(|at| edges[at])
            .collect();
    chosen.reverse();
    chosen
}

impl Stream {
    /// `arrivals` are times, weights and kinds.
    fn of(arrivals: &[(i64, f64, usize)], observed: &Observed, windows: &[Window]) -> Stream {
        let times: Vec<i64> = arrivals.iter().map(|arrival| arrival.0).collect();
        let (mut blocks, mut gaps) = (Vec::new(), Vec::new());
        for &window in windows {
            let first = times.partition_point(|&time| time < window.since);
            let own = &times[first..times.partition_point(|&time| time < window.until)];
            for pair in cuts(own, window).windows(2).filter(|_| !own.is_empty()) {
                let (window, seen) = (
                    Window { since: pair[0].1, until: pair[1].1.max(pair[0].1 + 1) },
                    first + pair[0].0..first + pair[1].0,
                );
                let usual_gap = window.length() as f64 / seen.len() as f64;
                gaps.extend(
                    times[seen.clone()]
                        .windows(2)
                        .map(|pair| ((pair[1] - pair[0]) as f64 / usual_gap - 1.0).powi(2)),
                );
                blocks.push(Block {
                    window,
                    rate: arrivals[seen.clone()].iter().map(|arrival| arrival.1).sum::<f64>()
                        / ms(window.length()),
                    seen,
                });
            }
        }
        let usual = arrivals.iter().map(|arrival| arrival.1).sum::<f64>()
            / ms(windows.iter().map(|window| window.length()).sum());
        blocks.extend(observed.other_hours.iter().map(|&(window, multiple)| Block {
            window,
            rate: usual * multiple,
            seen: 0..arrivals.len(),
        }));
        blocks.sort_by_key(|block| block.window.since);
        // The variance of exponential gaps is itself uncertain by this much.
        let noise = (8.0 / gaps.len() as f64).sqrt();
        let variance =
            mean(gaps).filter(|variance| (variance - 1.0).abs() > 3.0 * noise).unwrap_or(1.0);
        Stream {
            blocks,
            kinds: arrivals.iter().map(|arrival| arrival.2).collect(),
            shape: 1.0 / variance.clamp(0.01, 50.0),
        }
    }

    fn count(&self, window: Window) -> f64 {
        self.blocks
            .iter()
            .map(|block| block.rate * ms(block.window.intersect(window).length()))
            .sum()
    }
}

/// Each kind's index by its stream and the models that it calls.
type Kinds = BTreeMap<(Option<usize>, Vec<usize>), usize>;

fn is_mostly_struck(kinds: &Kinds, members: &[[Vec<usize>; 3]], stream: Option<usize>) -> bool {
    let alike =
        || kinds.iter().filter(|((other, _), _)| *other == stream).map(|(_, &kind)| &members[kind]);
    let [healthy, struck] = [0, 1].map(|state| alike().map(|own| own[state].len()).sum::<usize>());
    struck as f64 > MOST_STRUCK * (healthy + struck) as f64
}

/// The traces that each kind is drawn from. `members` are each kind's healthy ones, those that met an incident, and
/// those from before a lasting change. A kind that came only in incidents stands for its stream's commonest.
fn templates(kinds: &Kinds, members: &[[Vec<usize>; 3]]) -> Vec<Arc<[usize]>> {
    let mut all = vec![Vec::new(); members.len()];
    for ((stream, _), &kind) in kinds {
        let alike = || {
            kinds.iter().filter(|((other, _), _)| other == stream).map(|(_, &kind)| &members[kind])
        };

        let [own, struck, outdated] = &members[kind];
        all[kind] = match () {
            _ if own.is_empty() && struck.is_empty() => outdated.clone(),
            _ if is_mostly_struck(kinds, members, *stream) => [&own[..], struck].concat(),
            _ if own.is_empty() => alike()
                .map(|other| &other[0])
                .max_by_key(|other| other.len())
                .cloned()
                .unwrap_or_default(),
            _ => own.clone(),
        };
    }
    all.into_iter().map(Arc::from).collect()
}

impl Traffic {
    /// `scale` is how many traces each stands for, beyond its weight.
    pub fn of(observed: &Observed, learnt: &Learnt, scale: f64, with_incidents: bool) -> Traffic {
        let (mut kinds, mut members) = (BTreeMap::new(), Vec::<[Vec<usize>; 3]>::new());
        let mut arrivals: BTreeMap<Option<usize>, Vec<_>> = BTreeMap::new();
        for (at, (trace, template)) in observed.traces.iter().zip(&learnt.templates).enumerate() {
            let mut models: Vec<usize> =
                template.jobs.iter().map(|job| job.pool as usize).collect();
            models.retain(|&pool| pool < learnt.cluster.model_count);
            models.sort_unstable();
            models.dedup();
            let stream = models.first().copied().filter(|_| !template.is_verification);
            let kind = *kinds.entry((stream, models)).or_insert_with(|| {
                members.push(Default::default());
                members.len() - 1
            });
            if trace.start_ns >= observed.outdated_until {
                members[kind]
                    [usize::from(!with_incidents && observed.met_incident(trace, template))]
                .push(at);
            } else {
                members[kind][2].push(at);
            }
            arrivals.entry(stream).or_default().push((trace.start_ns, trace.weight * scale, kind));
        }
        // Two imports of different days have no quiet day between them.
        let together = observed.traces.chunk_by(|a, b| b.start_ns - a.start_ns < 60 * MINUTE);
        let mut windows: Vec<Window> = together
            .map(|traces| Window {
                since: traces[0].start_ns,
                until: traces[traces.len() - 1].start_ns + 1,
            })
            .collect();
        windows.retain(|window| window.length() > 1);
        if windows.is_empty() {
            windows.push(observed.window);
        }
        let streams = arrivals.values().map(|own| Stream::of(own, observed, &windows)).collect();
        windows.extend(observed.other_hours.iter().map(|hour| hour.0));
        windows.sort_by_key(|window| window.since);
        let (templates, is_mostly_struck) =
            (templates(&kinds, &members), is_mostly_struck(&kinds, &members, None));
        Traffic { is_mostly_struck, streams, templates, kinds, windows }
    }

    pub fn length_ms(&self) -> f64 {
        self.windows.iter().map(|window| ms(window.length())).sum()
    }

    /// Arrivals of all kinds a millisecond.
    pub fn arrivals_a_ms(&self) -> f64 {
        self.mean_rate(|_| 1.0)
    }

    /// The mean of [`Traffic::profile`].
    pub fn mean_rate(&self, amount: impl Fn(usize) -> f64) -> f64 {
        self.profile(amount).iter().map(|(length, rate)| length * rate).sum::<f64>()
            / self.length_ms()
    }

    /// How many arrivals of all kinds it has.
    pub fn arrivals(&self) -> f64 {
        self.arrivals_a_ms() * self.length_ms()
    }

    /// Verifications a second.
    pub fn rate(&self) -> f64 {
        1e3 * self.windows.iter().map(|&window| self.streams[0].count(window)).sum::<f64>()
            / self.length_ms()
    }

    pub fn within(&self, window: Window) -> Traffic {
        let windows = self
            .windows
            .iter()
            .map(|own| own.intersect(window))
            .filter(|own| own.length() > 0)
            .collect();
        Traffic { windows, ..self.clone() }
    }

    /// What is left without some minutes, which are counted from 1970.
    pub fn without(&self, minutes: &BTreeSet<i64>) -> Traffic {
        let mut windows = Vec::new();
        for &Window { mut since, until } in &self.windows {
            for minute in minutes.range(since / MINUTE..=until / MINUTE) {
                windows.push(Window { since, until: minute * MINUTE });
                since = (minute + 1) * MINUTE;
            }
            windows.push(Window { since, until });
        }
        windows.retain(|window| window.until > window.since);
        Traffic { windows, ..self.clone() }
    }

    /// As it would have been if no stream had come faster in some surges than in the minutes beside them.
    pub fn without_surges(&self, surges: impl Iterator<Item = Window>) -> Traffic {
        let mut calm = self.clone();
        for surge in surges {
            let near = surge.widened(MINUTE);
            let wide = near.widened(PEAK_NS);
            let length_ms = self.within(wide).length_ms() - self.within(near).length_ms();
            for stream in &mut calm.streams {
                let usual = (stream.count(wide) - stream.count(near)) / length_ms.max(1.0);
                let is_of_it = |block: &&mut Block| {
                    2 * block.window.intersect(near).length() > block.window.length()
                };
                stream
                    .blocks
                    .iter_mut()
                    .filter(is_of_it)
                    .for_each(|block| block.rate = block.rate.min(usual));
            }
        }
        calm
    }

    /// The stretch of some length, within `bounds`, with the most traffic.
    pub fn busiest(&self, length: i64, bounds: Window) -> Window {
        let edges = self
            .streams
            .iter()
            .flat_map(|stream| &stream.blocks)
            .flat_map(|block| [block.window.since, block.window.until - length]);
        let stretch = |since: i64| {
            let since = since.min(bounds.until - length).max(bounds.since);
            Window { since, until: since + length }.intersect(bounds)
        };
        let counted = edges.map(stretch).map(|window| {
            (self.streams.iter().map(|stream| stream.count(window)).sum::<f64>(), window)
        });
        counted.max_by(|a, b| a.0.total_cmp(&b.0)).map_or(bounds, |(_, window)| window)
    }

    pub fn peak(&self) -> Traffic {
        self.within(self.busiest(
            PEAK_NS,
            Window {
                since: self.windows[0].since,
                until: self.windows[self.windows.len() - 1].until,
            },
        ))
    }

    /// Its mean rates, with no change.
    pub fn steady(&self) -> Traffic {
        let window = Window { since: 0, until: PEAK_NS };
        let level = |stream: &Stream| {
            let rate = self.windows.iter().map(|&window| stream.count(window)).sum::<f64>()
                / self.length_ms();
            Stream {
                blocks: vec![Block { window, rate, seen: 0..stream.kinds.len() }],
                ..stream.clone()
            }
        };
        Traffic {
            streams: self.streams.iter().map(level).collect(),
            templates: self.templates.clone(),
            kinds: self.kinds.clone(),
            windows: vec![window],
            ..*self
        }
    }

    /// These arrivals with the work of another stretch's traces. A kind that it lacks gets its commonest.
    pub fn with_work_of(&self, other: &Traffic) -> Option<Traffic> {
        let commonest = other.templates.iter().max_by_key(|templates| templates.len())?;
        let mut mixed = self.clone();
        for (key, &kind) in &self.kinds {
            let alike = other.kinds.get(key).map_or(commonest, |&at| &other.templates[at]);
            mixed.templates[kind] = alike.clone();
        }
        Some(mixed)
    }

    /// The longest stretch within `bounds` in which verifications came at no more than so many a second.
    pub fn longest_below(&self, rate: f64, bounds: Window) -> Option<Window> {
        let is_quiet = |block: &Block| 1e3 * block.rate <= rate;
        let runs = self.streams[0].blocks.chunk_by(|a, b| is_quiet(a) && is_quiet(b));
        let stretches = runs.filter(|blocks| is_quiet(&blocks[0])).map(|blocks| {
            Window { until: blocks[blocks.len() - 1].window.until, ..blocks[0].window }
                .intersect(bounds)
        });
        stretches.filter(|stretch| stretch.length() > 0).max_by_key(|stretch| stretch.length())
    }

    /// What another window of the same cluster might have measured.
    pub fn resampled(&self, random: &mut Random) -> Traffic {
        let mut other = self.clone();
        for block in other.streams.iter_mut().flat_map(|stream| &mut stream.blocks) {
            block.rate *= Gamma::new(block.seen.len() as f64, 1.0 / block.seen.len() as f64)
                .map_or(1.0, |gamma| gamma.sample(random));
        }
        for (drawn, all) in other.templates.iter_mut().zip(&self.templates) {
            *drawn = all.iter().map(|_| all[random.random_range(0..all.len())]).collect();
        }
        other
    }

    /// The stretches in which no rate changes, each with the block of every stream that has one.
    fn pieces(&self) -> Vec<(Window, Vec<(usize, &Block)>)> {
        let blocks = || {
            self.streams
                .iter()
                .enumerate()
                .flat_map(|(at, stream)| stream.blocks.iter().map(move |block| (at, block)))
        };
        let mut edges: Vec<i64> = blocks()
            .map(|(_, block)| block.window)
            .chain(self.windows.iter().copied())
            .flat_map(|window| [window.since, window.until])
            .collect();
        edges.sort_unstable();
        edges.dedup();
        let inside = edges
            .windows(2)
            .filter(|pair| self.windows.iter().any(|window| window.contains(pair[0])));
        inside
            .map(|pair| {
                (
                    Window { since: pair[0], until: pair[1] },
                    blocks()
                        .filter(|(_, block)| block.rate > 0.0 && block.window.contains(pair[0]))
                        .collect(),
                )
            })
            .collect()
    }

    /// Each stretch's length in milliseconds, and how much arrives in one, given the amount that each template brings.
    pub fn profile(&self, amount: impl Fn(usize) -> f64) -> Vec<(f64, f64)> {
        let usual =
            |stream: &Stream| {
                let some =
                    stream.kinds.iter().enumerate().step_by(stream.kinds.len() / MAX_AVERAGED + 1);
                mean(some.map(|(at, &kind)| {
                    amount(self.templates[kind][at % self.templates[kind].len()])
                }))
                .unwrap_or(0.0)
            };
        let usual: Vec<f64> = self.streams.iter().map(usual).collect();
        let rate = |&(stream, block): &(usize, &Block)| usual[stream] * block.rate;
        self.pieces()
            .iter()
            .map(|(window, blocks)| (ms(window.length()), blocks.iter().map(rate).sum()))
            .collect()
    }

    /// About `count` arrivals at a multiple of the load. A short window is gone through again and
    /// again. A long one is shortened, and each arrival then stands for several.
    pub fn draw(&self, load: f64, count: usize, random: &mut Random) -> Vec<Arrival> {
        let pieces = self.pieces();
        let expected = load * self.arrivals();
        let (kept, rounds) = (
            (count as f64 / expected).min(1.0),
            (count as f64 / expected).round().clamp(1.0, 1e5) as usize,
        );
        let shortest = SHORTEST_PIECE_MS.min(
            ms(self.windows.iter().map(|window| window.length()).sum()) * kept
                / pieces.len() as f64,
        );
        let (mut arrivals, mut clock) = (Vec::with_capacity(count + count / 8), 0.0);
        for (window, blocks) in std::iter::repeat_n(&pieces, rounds).flatten() {
            let (whole, first) = (ms(window.length()), arrivals.len());
            let length = (whole * kept).max(shortest).min(whole);
            for (stream, block) in blocks.iter().map(|&(at, block)| (&self.streams[at], block)) {
                let Ok(gaps) = Gamma::new(stream.shape, 1.0 / (stream.shape * block.rate * load))
                else {
                    continue;
                };
                // The piece begins within a gap, and more likely within a long one.
                let Ok(first_gap) =
                    Gamma::new(stream.shape + 1.0, 1.0 / (stream.shape * block.rate * load))
                else {
                    continue;
                };
                let mut after = first_gap.sample(random) * random.random::<f64>();
                while after < length {
                    let alike =
                        &self.templates[stream.kinds[random.random_range(block.seen.clone())]];
                    let (template, real_ns) = (
                        alike[random.random_range(0..alike.len())],
                        window.since + (after / length * window.length() as f64) as i64,
                    );
                    arrivals.push(Arrival {
                        ms: clock + after,
                        real_ns,
                        template,
                        weight: (whole / length) as f32,
                    });
                    after += gaps.sample(random);
                }
            }
            if blocks.len() > 1 {
                arrivals[first..].sort_by(|a, b| a.ms.total_cmp(&b.ms));
            }
            clock += length;
        }
        arrivals
    }
}
