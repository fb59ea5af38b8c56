"""Names that stay because a release used them."""

from h3core.sequence import Example

NoisedSample = Example
CLIP_SALT = "preservation"  # seeds every clip that the base generates, as it did those in released caches
