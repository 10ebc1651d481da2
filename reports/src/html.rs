//! A document as one HTML file that needs nothing else.

use askama::Template;

use crate::Document;
use crate::document::Block;
use crate::figures::Shape;

#[derive(Template)]
#[template(path = "page.html")]
struct Page<'a> {
    document: &'a Document,
}

impl Document {
    pub fn to_html(&self) -> String {
        Page { document: self }.render().expect("the template only prints")
    }
}
