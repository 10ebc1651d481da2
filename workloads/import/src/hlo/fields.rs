//! Takes apart the bracketed, quoted text of HLO's attributes.

/// The bytes before the first that `stops`, outside brackets and quotes. `None` if one stays open.
pub(super) fn balanced(text: &str, stops: impl Fn(u8) -> bool) -> Option<usize> {
    let (mut bytes, mut depth) = (text.bytes().enumerate(), 0usize);
    while let Some((index, byte)) = bytes.next() {
        match byte {
            _ if depth == 0 && stops(byte) => return Some(index),
            b'(' | b'[' | b'{' => depth += 1,
            b')' | b']' | b'}' => depth = depth.checked_sub(1)?,
            b'"' => {
                while bytes.find(|(_, byte)| b"\"\\".contains(byte))?.1 == b'\\' {
                    bytes.next();
                }
            }
            _ => {}
        }
    }
    (depth == 0).then_some(text.len())
}

/// The text within a pair of brackets, or the text itself.
pub(super) fn inside(text: &str) -> &str {
    text.strip_prefix(['(', '[', '{'])
        .and_then(|rest| rest.strip_suffix([')', ']', '}']))
        .unwrap_or(text)
}

/// The parts of `text` between separators that are outside brackets and quotes.
pub(super) fn items(mut text: &str, separator: u8) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        text = Some(text.trim_start()).filter(|rest| !rest.is_empty())?;
        let (item, rest) =
            text.split_at(balanced(text, |byte| byte == separator).unwrap_or(text.len()));
        text = rest.get(1..).unwrap_or("");
        Some(item.trim_end())
    })
}

/// The keys and values of `{a=1, b=2}`.
pub(super) fn fields(text: &str, separator: u8) -> impl Iterator<Item = (&str, &str)> {
    let pairs = items(inside(text), separator).filter_map(|item| item.split_once('='));
    pairs.map(|(key, value)| (key.trim_end(), value.trim_start()))
}

pub(super) fn field<'a>(text: &'a str, key: &str, separator: u8) -> Option<&'a str> {
    fields(text, separator).find(|field| field.0 == key).map(|field| field.1)
}

/// A quoted string without its quotes and escapes; any other text is itself.
pub(super) fn unquote(text: &str) -> String {
    let Some(inner) = text.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) else {
        return text.to_owned();
    };
    let (mut bytes, mut rest) = (Vec::with_capacity(inner.len()), inner.as_bytes());
    while let [first, tail @ ..] = rest {
        let byte;
        (byte, rest) = match (first, tail) {
            (b'\\', [a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', tail @ ..]) => {
                ((a & 7) << 6 | (b & 7) << 3 | c & 7, tail)
            }
            (b'\\', [b'n', tail @ ..]) => (b'\n', tail),
            (b'\\', [escaped, tail @ ..]) => (*escaped, tail),
            _ => (*first, tail),
        };
        bytes.push(byte);
    }
    String::from_utf8_lossy(&bytes).into_owned()
}
