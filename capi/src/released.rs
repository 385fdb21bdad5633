//! The `sizeof` of each extensible struct in each released header, oldest first.

use crate::messages::tandem_envelope;
use crate::runtime::tandem_config;
use crate::struct_size::{Extensible, released_sizes};
use crate::table::{tandem_conversion, tandem_range, tandem_table, tandem_tags};

released_sizes! {
    tandem_config: [80];
    tandem_conversion: [72];
    tandem_envelope: [24];
    tandem_range: [40];
    tandem_table: [192];
    tandem_tags: [24];
}
