//! The fix that follows every "unknown name" message.

/// The candidate that `name` is most likely a misspelling of.
pub fn closest<'a>(name: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let name = name.to_lowercase();
    let distances = candidates.into_iter().map(|c| (strsim::damerau_levenshtein(&name, c), c));
    let (distance, best) = distances.min_by_key(|&(distance, _)| distance)?;
    (distance <= (name.chars().count().max(best.len()) / 3).max(1)).then_some(best)
}

/// "did you mean `x`?" when one candidate is close to `name`, or else the list of them.
pub fn suggest<'a>(name: &str, candidates: impl IntoIterator<Item = &'a str>) -> String {
    let candidates: Vec<&str> = candidates.into_iter().collect();
    match closest(name, candidates.iter().copied()) {
        Some(best) => format!("did you mean `{best}`?"),
        None => format!("expected one of: {}", candidates.join(", ")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nearness_counts_letters_and_not_bytes() {
        assert_eq!(closest("Pälm-8b", ["palm-8b", "gpt3"]), Some("palm-8b"));
        assert_eq!(closest("悶声表キカィケ", ["palm-8b", "gpt3"]), None);
    }
}
