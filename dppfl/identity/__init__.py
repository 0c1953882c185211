"""Who the parties are: the certificate authority, enrolment, and each party's own folder."""
