//! Interleaves runs, and prints their medians.

/// Runs each contender once in each of three rounds, and prints its median. One whose name starts with "postbox" also
/// gets its ratio to each of the others, and to the first of its own kind.
pub async fn compare(title: &str, names: &[&str], mut measure: impl AsyncFnMut(&str) -> f64) {
    let rounds = std::env::var("POSTBOX_BENCH_ROUNDS").map_or(3, |rounds| rounds.parse().unwrap());
    let only = std::env::var("POSTBOX_BENCH_ONLY").unwrap_or_default();
    let is_chosen = |name: &&&str| only.split('|').any(|phrase| format!("{title}: {name}.").contains(phrase));
    let mut contenders: Vec<_> = names.iter().filter(is_chosen).map(|name| (*name, Vec::new())).collect();
    if contenders.is_empty() {
        return;
    }
    for _ in 0..rounds {
        for (name, rates) in &mut contenders {
            rates.push(measure(name).await);
        }
    }
    println!("\n{title}, a second: median (slowest to fastest)");
    let mut references = Vec::<(&str, f64)>::new();
    for (name, rates) in &mut contenders {
        let [slowest, median, fastest] = [0.0, 0.5, 1.0].map(|fraction| quantile(rates, fraction));
        let is_ours = name.starts_with("postbox");
        let ratios =
            references.iter().filter(|_| is_ours).map(|(other, rate)| format!("  {:.2} x {other}", median / rate));
        println!("  {name:44} {median:7.0} ({slowest:.0} to {fastest:.0}){}", ratios.collect::<String>());
        if !references.iter().any(|(other, _)| other.starts_with("postbox")) {
            references.push((name, median));
        }
    }
}

pub fn quantile(values: &mut [f64], fraction: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    values[((values.len() - 1) as f64 * fraction).round() as usize]
}
