"""Plain data that describes a case: its scenario, its precision and the policy that its strategy declares."""
