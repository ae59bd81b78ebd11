//! Interleaves runs, and prints their medians.

/// Runs each contender once in each of three rounds, and prints its median with its ratio to the first `references`.
pub async fn compare(title: &str, names: &[&str], references: usize, mut measure: impl AsyncFnMut(&str) -> f64) {
    let rounds = std::env::var("POSTBOX_BENCH_ROUNDS").map_or(3, |rounds| rounds.parse().unwrap());
    let mut rates = vec![Vec::new(); names.len()];
    for _ in 0..rounds {
        for (name, rates) in names.iter().zip(&mut rates) {
            rates.push(measure(name).await);
        }
    }
    let medians: Vec<_> = rates.iter_mut().map(|rates| quantile(rates, 0.5)).collect();
    println!("\n{title}");
    for (index, name) in names.iter().enumerate() {
        let ratio = |reference: usize| format!("{:6.2} x {}", medians[index] / medians[reference], names[reference]);
        let ratios: Vec<_> = (0..references).filter(|_| index >= references).map(ratio).collect();
        println!("  {name:44} {:8.0}  {}", medians[index], ratios.join("  "));
    }
}

pub fn quantile(values: &mut [f64], fraction: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    values[((values.len() - 1) as f64 * fraction).round() as usize]
}
